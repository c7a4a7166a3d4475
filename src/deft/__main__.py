from deft.cli import main

raise SystemExit(main())
