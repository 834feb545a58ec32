from truestep.cli.main import main

raise SystemExit(main())
