"""How a checkpoint looks in a notebook."""

from html import escape

from ._native import Source, in_units

#: How many tensors are shown from the start, and as many from the end.
_ROWS = 15
_LONGEST_NAME = 200


def _cell(text: str) -> str:
    text = text if len(text) <= _LONGEST_NAME else text[:_LONGEST_NAME] + "…"
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    # Notebooks typeset text between dollar signs as mathematics, but not inside <code>.
    return f'<td style="text-align: left"><code>{escape(text)}</code></td>'


def table(source: Source) -> str:
    def row(name: str) -> str:
        tensor = source.tensor(name)
        cells = [name, tensor.dtype, str(tensor.shape), in_units(tensor.nbytes)]
        return f"<tr>{''.join(map(_cell, cells))}</tr>"

    names = source.names()
    if len(names) <= 2 * _ROWS:
        rows = list(map(row, names))
    else:
        gap = f'<tr><td colspan="4">{len(names) - 2 * _ROWS:,} more</td></tr>'
        rows = [*map(row, names[:_ROWS]), gap, *map(row, names[-_ROWS:])]
    heading = "".join(f"<th>{title}</th>" for title in ("name", "dtype", "shape", "size"))
    return (
        f"<table><caption>safetfs.Checkpoint: {source.describe()}</caption>"
        f"<thead><tr>{heading}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    )
