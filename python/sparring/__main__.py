from sparring._cli import main

raise SystemExit(main())
