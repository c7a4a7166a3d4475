"""Off-screen MuJoCo cameras that are quick without a GPU."""

import copy
import ctypes.util
import importlib.util
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from deft.errors import DeftError
from deft.extras import import_extra
from deft.robot.depth import Calibration

NO_OPENGL = """Rendering needs OpenGL, which could not start ({reason}). Install it with one of:
  Debian, Ubuntu:  sudo apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri libgl1
  Fedora:          sudo dnf install mesa-libEGL mesa-dri-drivers mesa-libGL"""
MAX_SIDE = 1024
MESH_CELL = 0.016  # metres; under two pixels of a 64-pixel view of the arm


@dataclass(frozen=True)
class FreeView:
    """A camera fixed in the world. Angles are in degrees."""

    target: tuple[float, float, float]
    distance: float
    azimuth: float
    elevation: float


def import_mujoco(extra: str = "sim") -> ModuleType:
    """MuJoCo picks its OpenGL back end when first imported, and its default needs a display."""
    if sys.platform == "linux":
        only_osmesa = not ctypes.util.find_library("EGL") and ctypes.util.find_library("OSMesa")
        os.environ.setdefault("MUJOCO_GL", "osmesa" if only_osmesa else "egl")
        os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's threads cost more than they save on small pictures
        if importlib.util.find_spec("triton"):
            # Mesa and Triton each bring an LLVM. If Mesa's is first, importing Triton crashes, and PyTorch imports it.
            importlib.import_module("triton")
    try:
        return import_extra("mujoco", extra)
    except (ImportError, AttributeError, OSError, RuntimeError) as error:  # how PyOpenGL meets a missing library
        raise DeftError(NO_OPENGL.format(reason=error)) from error


class Renderer:
    """Draws one model without shadows or reflections. Use it from the thread that made it."""

    def __init__(self, model: Any, data: Any) -> None:
        self._mujoco = mujoco = import_mujoco()
        self._model, self._data = model, data
        try:
            # MuJoCo's own finaliser prints a traceback if the context failed to start, or outlives the interpreter.
            self._gl = type("GLContext", (mujoco.GLContext,), {"__del__": lambda _: None})(MAX_SIDE, MAX_SIDE)
            self._gl.make_current()
            self._context = mujoco.MjrContext(_for_drawing(model), mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:  # each back end raises its own kind
            raise DeftError(NO_OPENGL.format(reason=error)) from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._options = mujoco.MjvOption()
        self._scene = mujoco.MjvScene(model, maxgeom=1000)
        for flag in ("mjRND_SHADOW", "mjRND_REFLECTION", "mjRND_SKYBOX"):
            self._scene.flags[getattr(mujoco.mjtRndFlag, flag)] = False

    def show(self, model: Any, data: Any) -> None:
        """Go on with another model. It must have the first one's meshes, textures and planes."""
        self._model, self._data = model, data

    def draw(self, view: str | FreeView, height: int, width: int) -> np.ndarray:  # uint8 [h, w, 3]
        image = np.empty((height, width, 3), np.uint8)
        self._render(view, image, None)
        return image[::-1].copy()

    def draw_with_depth(self, view: str, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Also float32 [h, w]: metres along the camera's axis, and 0 where nothing is in range."""
        image, buffer = np.empty((height, width, 3), np.uint8), np.empty((height, width), np.float32)
        self._render(view, image, buffer)
        near, far = (self._model.stat.extent * z for z in (self._model.vis.map.znear, self._model.vis.map.zfar))
        depth = near / (1 - buffer * (1 - near / far)) * (buffer < 1)
        return image[::-1].copy(), depth[::-1].astype(np.float32)

    def calibration(self, view: str, height: int, width: int) -> Calibration:
        focal = height / 2 / np.tan(np.radians(self._model.camera(view).fovy[0]) / 2)
        camera, extrinsics = self._data.camera(view), np.eye(4)
        extrinsics[:3, :3], extrinsics[:3, 3] = camera.xmat.reshape(3, 3) * [1, -1, -1], camera.xpos
        return Calibration(np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]]), extrinsics)

    def _render(self, view: str | FreeView, image: np.ndarray, depth: np.ndarray | None) -> None:
        mujoco, camera = self._mujoco, self._mujoco.MjvCamera()
        if isinstance(view, str):
            camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self._model.camera(view).id
        else:
            camera.lookat, camera.distance = view.target, view.distance
            camera.azimuth, camera.elevation = view.azimuth, view.elevation
        self._gl.make_current()
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, self._options, None, camera, everything, self._scene)
        area = mujoco.MjrRect(0, 0, image.shape[1], image.shape[0])
        mujoco.mjr_render(area, self._scene, self._context)
        mujoco.mjr_readPixels(image, depth, area, self._context)

    def close(self) -> None:
        if self._context:
            self._gl.make_current()
            self._context.free()
            self._gl.free()
        self._context = None


def _for_drawing(model: Any) -> Any:
    """A copy with coarser meshes, since triangles set the cost of software rendering. Physics keeps the original."""
    model = copy.copy(model)
    model.vis.global_.offwidth = model.vis.global_.offheight = MAX_SIDE
    model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
    model.vis.quality.numslices, model.vis.quality.numstacks, model.vis.quality.numquads = 12, 8, 1
    for mesh in range(model.nmesh):
        first, count = model.mesh_faceadr[mesh], model.mesh_facenum[mesh]
        if count < 500:
            continue
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        _, leader, cell = np.unique(np.round(vertices / MESH_CELL), axis=0, return_index=True, return_inverse=True)
        faces = leader[cell.ravel()][model.mesh_face[first : first + count]]
        kept = np.flatnonzero((faces != np.roll(faces, 1, axis=1)).all(axis=1))
        model.mesh_face[first : first + len(kept)] = faces[kept]
        for corners in (model.mesh_facenormal, model.mesh_facetexcoord):
            corners[first : first + len(kept)] = corners[first + kept]
        model.mesh_facenum[mesh] = len(kept)
    return model
