import sys

from tilewright._tools.cli import main

sys.exit(main())
