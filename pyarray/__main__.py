import sys

from pyarray._surfaces.cli import main

sys.exit(main())
