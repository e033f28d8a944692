"""Writes the list of ops: python -m tests.docs.signatures > docs/signatures.md"""

from itertools import groupby

from fuzzer.refs.catalogue import catalogue
from fuzzer.supervise.survey import has_gradient

HEAD = """\
# The built-in ops

Write your kernel with its op's signature, and pass the op's name to `check`:

```python
import torch

from ulpfuzz import check


def my_softmax(input, dim):
    return torch.softmax(input.float(), dim).to(input.dtype)


check(my_softmax, "softmax", cases=100)
```

Optional arguments may be left out: see
[how a kernel is called](python.md#how-a-kernel-is-called).
`ulpfuzz ops` prints this list too.
The page is made by `tests/docs/signatures.py`.
"""


def page():
    parts = [HEAD]
    for family, ops in groupby(catalogue().values(), lambda op: op.family):
        lines = (op.signature + "  # no gradient" * (not has_gradient(op)) for op in ops)
        title = family.replace("_", " ").capitalize()
        parts.append("\n".join((f"## {title}\n\n```", *lines, "```\n")))
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
