"""Compare measured rows with their target times, and format them as a table and a chart."""

from benchmarks.layers.cases import COMMON_SHAPES


def add_target_times(rows):
    """Add each row's `target` time. A peer counts at its fastest thread count up to the row's."""
    for row in rows:
        for other in rows:
            same_case = (other["name"], other["training"]) == (row["name"], row["training"])
            if same_case and other["threads"] < row["threads"]:
                row["peers"] = {name: min(time, other["peers"][name]) for name, time in row["peers"].items()}
        target = max(min(row["peers"].values()) / (3 if row["training"] else 2), row["lower_bound"] / 0.8)
        torch_nn_time = row["peers"].get("torch.nn", target)
        row["target"] = torch_nn_time if row["case"]["step_count"] == 1 else min(target, torch_nn_time)


def format_table(rows):
    header = (
        "| Case | Pass | Threads | ms | torch.nn | Best peer | Speed-up | Lower bound / ms | ms / target |"
    )
    lines = [header, "| --- | --- | --: | --: | --: | --- | --: | --: | --: |"]
    for row in rows:
        seconds, peers = row["seconds"], row["peers"]
        fastest = min(peers, key=peers.get)
        cells = [
            row["name"],
            "training" if row["training"] else "inference",
            row["threads"],
            f"{seconds * 1e3:.3f}",
        ]
        cells += [f"{peers['torch.nn'] * 1e3:.3f}" if "torch.nn" in peers else ""]
        cells += [f"{fastest} {peers[fastest] * 1e3:.3f}", f"{peers[fastest] / seconds:.1f}x"]
        cells += [f"{row['lower_bound'] / seconds:.0%}", f"{seconds / row['target']:.2f}"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def format_summary(rows):
    missed = sorted((r for r in rows if r["seconds"] > r["target"]), key=lambda r: r["target"] / r["seconds"])
    slower_count = sum(row["seconds"] > row["peers"].get("torch.nn", float("inf")) for row in rows)
    peaks = {
        row["threads"]: f"{row['peak_flops'] / 1e9:.0f} GFLOP/s on {row['threads']} thread(s)" for row in rows
    }
    met_count = len(rows) - len(missed)
    text = f"Peak: {', '.join(peaks.values())}. {met_count} of {len(rows)} rows "
    text += f"({met_count / len(rows):.0%}) meet their target; {slower_count} are slower than torch.nn."
    return f"{text}\n\nWorst first:\n\n{format_table(missed)}" if missed else text


def save_chart(rows, path):
    """Plot each cell's speed-up over its fastest peer, for one medium shape on all threads."""
    import matplotlib.pyplot as plt

    thread_count = max(row["threads"] for row in rows)
    shape = "x".join(map(str, COMMON_SHAPES[2]))
    shown = [row for row in rows if row["threads"] == thread_count and row["name"].endswith(shape)]
    if not shown:
        return
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for training, panel in enumerate(panels):
        panel_rows = [row for row in shown if row["training"] == training][::-1]
        speedups = [min(row["peers"].values()) / row["seconds"] for row in panel_rows]
        bars = panel.barh([row["case"]["cell"] for row in panel_rows], speedups, color="#2b6cb0")
        labels = [
            f"{speedup:.1f}x ({row['lower_bound'] / row['seconds']:.0%} of peak)"
            for speedup, row in zip(speedups, panel_rows)
        ]
        panel.bar_label(bars, labels, padding=3, fontsize=8)
        panel.axvline(1, color="gray", linewidth=0.8)
        panel.set(title=("Inference", "Training")[training], xlim=(0, 1.5 * max(speedups)))
        panel.set_xlabel("speed-up over the fastest peer")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        "{} steps, batch {}, {} inputs, hidden size {}".format(*COMMON_SHAPES[2])
        + f"; {thread_count} threads",
        fontsize=10,
    )
    figure.savefig(path, metadata={"Date": None})
