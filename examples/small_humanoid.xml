<!-- A humanoid of eight joints, half the G1's size. small_humanoid.toml describes it to `deft standup`. -->
<mujoco>
  <default><geom type="capsule" size="0.025" density="1500"/><joint axis="0 1 0"/></default>
  <worldbody>
    <body name="torso" pos="0 0 0.39">
      <freejoint/>
      <geom fromto="0 0 0.04 0 0 0.14" size="0.05"/>
      <geom type="sphere" pos="0 0 0.24" size="0.04"/>
      <body name="left_thigh" pos="0 0.06 -0.02">
        <joint name="left_hip" range="-150 60"/>
        <geom fromto="0 0 0 0 0 -0.17"/>
        <body name="left_shank" pos="0 0 -0.17">
          <joint name="left_knee" range="-5 160"/>
          <geom fromto="0 0 0 0 0 -0.15" size="0.02"/>
          <body name="left_foot" pos="0 0 -0.18">
            <joint name="left_ankle" range="-55 35"/>
            <geom fromto="-0.04 0 -0.005 0.07 0 -0.005" size="0.015"/>
          </body>
        </body>
      </body>
      <body name="left_arm" pos="0 0.11 0.16">
        <joint name="left_shoulder" range="-170 150"/>
        <geom fromto="0 0 0 0 0 -0.24" size="0.015"/>
      </body>
      <body name="right_thigh" pos="0 -0.06 -0.02">
        <joint name="right_hip" range="-150 60"/>
        <geom fromto="0 0 0 0 0 -0.17"/>
        <body name="right_shank" pos="0 0 -0.17">
          <joint name="right_knee" range="-5 160"/>
          <geom fromto="0 0 0 0 0 -0.15" size="0.02"/>
          <body name="right_foot" pos="0 0 -0.18">
            <joint name="right_ankle" range="-55 35"/>
            <geom fromto="-0.04 0 -0.005 0.07 0 -0.005" size="0.015"/>
          </body>
        </body>
      </body>
      <body name="right_arm" pos="0 -0.11 0.16">
        <joint name="right_shoulder" range="-170 150"/>
        <geom fromto="0 0 0 0 0 -0.24" size="0.015"/>
      </body>
    </body>
  </worldbody>
</mujoco>
