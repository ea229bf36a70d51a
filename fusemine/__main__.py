"""The command line: `fusemine`, and `python -m fusemine`."""

from fusemine.commandline import group


def main() -> None:
    app = group("Finds operator-fusion rules by measurement.", {})
    app()


if __name__ == "__main__":
    main()
