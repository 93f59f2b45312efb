import sys

from lowmem.cli.main import main

sys.exit(main())
