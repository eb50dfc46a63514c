"""`python -m tilewise.cli`, for a checkout that is not installed."""

from tilewise.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
