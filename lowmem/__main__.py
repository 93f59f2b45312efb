import sys

from lowmem_cli import main

sys.exit(main())
