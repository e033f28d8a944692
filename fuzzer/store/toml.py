"""Reads the TOML files that people edit."""

import tomllib
from pathlib import Path
from typing import Any

from fuzzer.refs.errors import InputError


def read_toml(path: Path, what: str, most_bytes: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise InputError(f"{path} is over {most_bytes >> 20} MiB; is it really a {what}?")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} nests its values too deeply; is it really a {what}?") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f'{path} is not TOML: {error}; write each line as key = "text", with straight quotes'
        ) from None


def lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}
