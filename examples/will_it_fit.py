"""Will a model fit, with a prompt this long? This is `pyarray estimate`, called from a script.

python examples/will_it_fit.py config.json --prompt-tokens 32000 --bits 4 --memory "64 GiB"
"""

import subprocess
import sys

sys.exit(subprocess.call([sys.executable, "-P", "-m", "pyarray", "estimate", *sys.argv[1:]]))
