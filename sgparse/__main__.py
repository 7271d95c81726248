import sys

from sgparse.cli import main

sys.exit(main())
