"""The figures that docs/stan.md quotes."""

import statistics

SLOW_GRADIENT = 5e-6  # Seconds. Below this, the time of the call hides that of the work.


def _part(files, device, part):
    return {row["name"]: row for row in files.get(device, ()) if row["part"] == part and "error" not in row}


def _rate(row):
    return row["ess"] / row["seconds"]


def _spread(what, values, middle=statistics.geometric_mean):
    if not values:
        return []
    least, most = min(values, key=values.get), max(values, key=values.get)
    ends = f"from {values[least]:.3g} ({least}) to {values[most]:.3g} ({most})"
    return [f"{what}: {middle(values.values()):.3g} over {len(values)}, {ends}"]


def summary(files):
    """`files` are the rows by device, and by peer."""
    peers, lines = [_part(files, peer, peer) for peer in ("cmdstan", "stanli")], []
    for device in ("cpu", "cuda"):
        for part in ("fits", "fits of many chains"):
            fits = _part(files, device, part)
            known = {name: row for name, row in fits.items() if "z" in row and all(name in each for each in peers)}
            leads = {name: _rate(row) / max(_rate(each[name]) for each in peers) for name, row in known.items()}
            lines += _spread(f"{device} {part}: ESS a second over the better peer's", leads)
            lines += _spread(
                f"{device} {part}: largest z", {name: row["z"] for name, row in known.items()}, statistics.median
            )
        theirs = _part(files, "cmdstan", "cmdstan_steps")
        for part in ("steps", "steps of many chains"):
            for name, row in _part(files, device, part).items():
                beside = f"; CmdStan {theirs[name]['rate']:,.0f}" if name in theirs else ""
                lines.append(f"{device} {part} a second, {name}: {row['rate']:,.0f} ({row['engine']}){beside}")
        slow = {name: row for name, row in _part(files, device, "gradients").items() if row["stanli"] >= SLOW_GRADIENT}
        lines += _spread(
            f"{device}: stanli's gradient over ours",
            {name: row["stanli"] / row["cobnut"] for name, row in slow.items()},
        )
        twins = {name: row["stan"] / row["python"] for name, row in _part(files, device, "twins").items()}
        lines += _spread(f"{device}: a step over its Python twin's", twins)
        starts = {name: row["seconds"] for name, row in _part(files, device, "start").items()}
        lines += _spread(f"{device}: median seconds to a first draw", starts, statistics.median)
    lines += [
        f"failed: {row['part']} {row['name']}: {row['error'][:80]}"
        for rows in files.values()
        for row in rows
        if "error" in row
    ]
    return "\n".join(lines)
