"""``python -m oakum`` is the ``oakum`` command."""

from oakum.cli import main

if __name__ == "__main__":
    main()
