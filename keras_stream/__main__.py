import sys

from keras_stream.cli.main import main

sys.exit(main())
