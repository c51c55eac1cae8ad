"""The version of the package, which ranks also compare at init."""

VERSION = "0.1.0"
