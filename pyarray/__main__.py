import sys

from pyarray._commands.cli import main

sys.exit(main())
