// Builds the report from the runs' data. Users' text only ever becomes text nodes.
(() => {
  const runs = JSON.parse(document.getElementById("runs").textContent);
  const main = document.querySelector("main");
  const compares = runs.length > 1;
  const COLOURS = 6; // `--line-0` and so on. More could not be told apart, so further runs take them again with dashes.
  const DASHES = [[], [8, 4], [2, 3], [9, 3, 2, 3]];
  const styled = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);
  const lookOf = (number) => ({ colour: `--line-${number % COLOURS}`, dash: DASHES[Math.floor(number / COLOURS) % DASHES.length] });
  const CHARTS = [
    ["Completion length", ["completions/mean_length", "completions/min_length", "completions/max_length"]],
    ["Share of flat groups", ["frac_reward_zero_std"]],
    ["Share of completions cut off", ["completions/clipped_ratio"]],
    ["Loss", ["loss"]],
    ["Rewards", ["rewards/chosen", "rewards/rejected"]],
    ["Rewards", ["max_reward", "mean_reward", "min_reward"]],
    ["Reward margin", ["rewards/margins"]],
    ["Reward accuracy", ["rewards/accuracies"]],
    ["KL estimate", ["kl"]],
  ];
  const LAST_CHARTS = [
    ["Learning rate", ["learning_rate"]],
    ["Gradient norm", ["grad_norm"]],
    ["Tokens a second", ["tokens_per_second"]],
    ["Examples a second", ["examples_per_second"]],
  ];
  const NEVER_CHARTED = /^(epoch|total_flos|train_.*)$|(num_tokens|runtime|(samples|steps)_per_second)( \(|$)/;
  const FOLDED = /\(other data( \d+)?\)$|(logits|logps)\/|.entropy$|^(clip_ratio|sampling)\/|^rewards\/.*\/std$|^completions\/.*terminated_length$/;
  const INCIDENTAL = /^(output_dir|run_name|command|model\.weights|memory\..*)$/; // differ between any runs, or follow from others
  const CHOSEN = /^data\.|^adapters\..*\.(peft_type|r|lora_alpha|target_modules)$/;
  const OF_A_REWARD = /^rewards\/(.*)\/mean$/;

  function element(tag, className, ...children) {
    const made = document.createElement(tag);
    if (className) made.className = className;
    made.append(...children);
    return made;
  }

  function shown(value) {
    if (value === null || value === undefined) return "–";
    if (typeof value === "object") return JSON.stringify(value);
    if (typeof value !== "number") return String(value);
    if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
    const rounded = Number(value.toPrecision(4));
    return Math.abs(value) < 1e-3 ? rounded.toExponential() : String(rounded);
  }

  const titled = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
  const exactly = (value) => (typeof value === "number" ? (value && Math.abs(value) < 1e-3 ? value.toExponential() : String(value)) : shown(value));
  const differ = (values) => new Set(values.map((value) => JSON.stringify(value ?? null))).size > 1;

  function swatch({ colour, dash }) {
    const [image, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
    image.setAttribute("class", "swatch");
    line.setAttribute("d", "M0 4h26");
    Object.assign(line.style, { stroke: `var(${colour})`, strokeDasharray: dash.join(" ") });
    image.append(line);
    return image;
  }

  function table(rows, { byRun = false, marks = false, show = shown } = {}) {
    const lines = rows.map(([name, ...values]) =>
      element("tr", marks && differ(values) ? "differs" : "", element("th", "", name), ...values.map((value) => element("td", "", show(value)))),
    );
    const names = runs.map((run, number) => element("th", "run", swatch(lookOf(number)), run.name));
    return element("table", "facts", ...(byRun && compares ? [element("tr", "", element("th"), ...names)] : []), ...lines);
  }

  function section(title, ...children) {
    main.append(element("h2", "", title), ...children);
    return children[0];
  }

  function plot(parent, title, axis, series, data, xScale = {}) {
    const holder = element("div");
    parent.append(element("div", "card", element("h3", "", title), holder));
    const rule = { stroke: styled("--rule"), width: 1 };
    const look = { stroke: styled("--faint"), grid: rule, ticks: rule, font: "11px system-ui, sans-serif" };
    const wholeOnly = (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? shown(tick) : ""));
    const isAllZero = data.slice(1).every((line) => line.every((value) => !value)); // uPlot would go up to 100
    const yScale = xScale.range ? { range: (_, __, most) => [0, most * 1.05] } : isAllZero || title.startsWith("Share of") ? { range: [0, 1] } : {};
    const chart = new uPlot(
      {
        cursor: { focus: { prox: 12 } },
        focus: { alpha: 0.2 },
        hooks: { draw: axis === "step" && !compares ? [markKeptStep] : [] },
        width: holder.clientWidth || 340,
        height: 200,
        scales: { x: { time: false, ...xScale }, y: yScale },
        axes: [{ ...look, size: 28, values: wholeOnly }, { ...look, size: 56, values: (_, ticks) => ticks.map(shown) }],
        series: [{ label: axis }, ...series.map((it) => ({ value: (_, value) => shown(value), ...it }))],
      },
      data,
      holder,
    );
    holder.querySelectorAll(".u-marker").forEach((marker, at) => series[at - 1]?.look && marker.replaceWith(swatch(series[at - 1].look)));
    new ResizeObserver(() => holder.clientWidth && chart.setSize({ width: holder.clientWidth, height: 200 })).observe(holder);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chart.redraw(false, true));
  }

  function markKeptStep({ ctx, bbox, valToPos }) {
    const step = runs[0].record.kept_step;
    if (step == null) return;
    ctx.save();
    ctx.fillStyle = styled("--kept")();
    ctx.fillRect(valToPos(step, "x", true) - 3 * devicePixelRatio, bbox.top, 6 * devicePixelRatio, bbox.height);
    ctx.restore();
  }

  function lineChart(parent, title, lines) {
    lines = lines.filter(({ points }) => points);
    if (!lines.length) return;
    const series = lines.map(({ label, look, points, isEval }) => ({
      label,
      look,
      stroke: styled(look.colour),
      width: 2,
      dash: look.dash.map((length) => length * devicePixelRatio),
      spanGaps: true,
      points: { show: points.length < (isEval ? 60 : 3), size: 5, fill: styled(look.colour) },
    }));
    plot(parent, title, "step", series, uPlot.join(lines.map(({ points }) => [0, 1].map((axis) => points.map((point) => point[axis])))));
  }

  // One run has its related figures in one chart. Several have a chart for each, in which a line's look means a run.
  function chart(parent, title, names) {
    const figures = names.flatMap((name, place) =>
      [false, true].map((isEval) => {
        const label = `${isEval ? "eval" : "train"}${names.length > 1 ? ` ${name.split("/").at(-1)}` : ""}`;
        return { key: isEval ? `eval_${name}` : name, label, isEval, place: names.length > 1 ? place : Number(isEval) };
      }),
    );
    if (!compares) {
      const look = ({ place, isEval }) => ({ ...lookOf(place), dash: DASHES[Number(isEval)] });
      return lineChart(parent, title, figures.map((it) => ({ ...it, look: look(it), points: runs[0].lines[it.key] })));
    }
    for (const { key, label, isEval } of figures) {
      const lines = runs.map((run, number) => ({ label: run.name, look: lookOf(number), points: run.lines[key], isEval }));
      lineChart(parent, label === "train" ? title : `${title}, ${label}`, lines);
    }
  }

  function header() {
    document.title = runs.map((run) => run.name).join(" · ");
    main.append(element("h1", "", document.title));
    const last = (run, name) => run.lines[name]?.at(-1)[1];
    const steps = (run) => {
      const taken = Math.max(0, ...Object.values(run.lines).map((line) => line.at(-1)[0]));
      return run.record.total_steps ? `${shown(taken)} of ${shown(run.record.total_steps)}` : taken;
    };
    const ofTheModel = new Map([
      ["reward", "Reward"],
      ["eval_reward", "Eval reward"],
      ["loss", "Loss"],
      ["eval_loss", "Eval loss"],
      ["eval_rewards/accuracies", "Eval reward accuracy"],
      ["eval_accuracy", "Eval accuracy"],
    ]);
    for (const { record } of runs) {
      const watched = `eval_${String(record.settings.metric_for_best_model ?? "loss").replace(/^eval_/, "")}`;
      if (!ofTheModel.has(watched)) ofTheModel.set(watched, titled(watched));
    }
    const figures = [
      ["Steps", steps],
      ["Kept step", (run) => run.record.kept_step],
      ...[...ofTheModel].map(([key, name]) => [name, (run) => run.results[key]?.[0], key]),
      ["Tokens", (run) => last(run, "num_tokens") || undefined],
      ["Seconds", (run) => last(run, "train_runtime")],
    ].filter(([, of]) => runs.some((run) => of(run) != null));
    if (compares) return main.append(element("div", "figures", element("div", "card", table(figures.map(([name, of]) => [name, ...runs.map(of)]), { byRun: true }))));
    const [run] = runs;
    const { trainer, model, kept_step: kept } = run.record;
    const cards = figures.map(([name, of, key]) => {
      const remark = kept == null ? "" : key ? `at step ${shown(run.results[key][1])}` : name === "Kept step" ? "the best model" : "whole run";
      return element("div", "card", element("span", "faint", name), element("b", "", shown(of(run))), element("small", "faint", remark));
    });
    main.append(element("div", "faint", [trainer, model?.name].filter(Boolean).join(" · ")), element("div", "figures", ...cards));
  }

  function charts() {
    const grid = section("Metrics", element("div", "grid"));
    const all = new Set(runs.flatMap((run) => Object.keys(run.lines)).map((name) => name.replace(/^eval_/, "")));
    const ofRewards = [...all].filter((name) => OF_A_REWARD.test(name)).map((name) => [name.replace(OF_A_REWARD, "Reward: $1"), [name]]);
    const first = [["Reward", ["reward"]], ...ofRewards, ...CHARTS];
    const others = [...all].filter((name) => !NEVER_CHARTED.test(name) && ![...first, ...LAST_CHARTS].some(([, names]) => names.includes(name)));
    const isFolded = (name) => FOLDED.test(name) || (name === "entropy" && !ofRewards.length);
    first.forEach(([title, names]) => chart(grid, title, names));
    others.filter((name) => !isFolded(name)).forEach((name) => chart(grid, titled(name), [name]));
    LAST_CHARTS.forEach(([title, names]) => chart(grid, title, names));
    if (!grid.children.length) grid.append(element("p", "faint", "Nothing has been logged yet."));
    const folded = others.filter(isFolded);
    if (!folded.length) return;
    const more = element("div", "grid");
    main.append(element("details", "", element("summary", "", `${folded.length} more`), more));
    folded.forEach((name) => chart(more, name, [name]));
  }

  function samples() {
    const byPrompt = new Map();
    for (const run of runs)
      for (const { step, samples } of compares ? [run.samples.find(({ step }) => step === run.record.kept_step) ?? run.samples.at(-1)].filter(Boolean) : run.samples)
        for (const [prompt, answer] of samples)
          byPrompt.set(prompt, [...(byPrompt.get(prompt) ?? []), [`${compares ? `${run.name}, ` : ""}step ${step}`, answer]]);
    const cards = [...byPrompt].map(([prompt, answers]) => element("div", "card", element("h3", "prompt", prompt), table(answers)));
    if (cards.length) section("Samples", element("div", "grid wide", ...cards));
  }

  function groupCard({ names, group_size: size }, { origin, prompt, completions }) {
    const cells = (tag, className, values) => values.map((value) => element(tag, className, shown(value)));
    const heads = names.length ? [...(names.length > 1 ? names : []), "reward", "advantage"] : [];
    const rows = completions.map(({ text, tokens, is_truncated: isCut, rewards, reward, advantage }) => {
      const figures = names.length ? [...(names.length > 1 ? rewards : []), reward, advantage] : [];
      return element("tr", "", ...cells("td", "completion", [text]), ...cells("td", "number", [`${shown(tokens)}${isCut ? ", cut off" : ""}`, ...figures]));
    });
    const head = element("tr", "", element("th", "", completions.length < size ? `${completions.length} of ${size} completions` : "completion"), ...cells("th", "number", ["tokens", ...heads]));
    return element("div", "card group", element("div", "faint", origin), element("h3", "prompt", prompt), element("table", "facts", head, ...rows));
  }

  function groups() {
    const batches = runs.flatMap((run) => run.groups.map((batch) => ({ ...batch, run })));
    if (!batches.length) return;
    const label = ({ run, step, is_training: isTraining }) => `${compares ? `${run.name}, ` : ""}step ${shown(step)}, ${isTraining ? "train" : "eval"}`;
    const choice = element("select", "", ...batches.map((batch) => element("option", "", label(batch))));
    const cards = element("div", "groups");
    choice.ariaLabel = "The step of the groups";
    choice.selectedIndex = batches.length - 1;
    choice.onchange = () => cards.replaceChildren(...batches[choice.selectedIndex].groups.map((group) => groupCard(batches[choice.selectedIndex], group)));
    section("Sampled groups", choice, cards).onchange();
  }

  function data() {
    const users = new Map(); // a dataset that several runs share is shown once
    for (const run of runs)
      for (const key of Object.entries(run.record.data ?? {}).map((set) => JSON.stringify(set))) users.set(key, [...(users.get(key) ?? []), run.name]);
    const sets = [...users].map(([key, names]) => {
      const [name, facts] = JSON.parse(key);
      return [names.length < runs.length ? `${names.join(", ")}: ${name}` : name, facts];
    });
    if (!sets.length) return;
    const grid = section("Data", element("div", "grid wide"));
    for (const [name, { lengths, tree_tokens: kept, ...facts }] of sets) {
      const rows = Object.entries(facts).map(([key, value]) => [key.replaceAll("_", " "), value]);
      if (kept) rows.push(["tokens saved by the tree", `${shown(facts.tokens - kept)} (${Math.round(100 - (100 * kept) / facts.tokens)}%)`]);
      grid.append(element("div", "card", element("h3", "", name), table(rows)));
      if (!lengths) continue;
      const { bin_width: width, counts } = lengths;
      const bars = { label: "sequences", fill: styled("--line-0"), look: lookOf(0), width: 0, paths: uPlot.paths.bars({ size: [0.9], align: -1 }), points: { show: false } };
      plot(grid, `${name}: lengths`, "tokens, up to", [bars], [counts.map((_, bin) => (bin + 1) * width), counts], { range: [0, counts.length * width] });
    }
  }

  function settings() {
    const flat = (value, prefix) =>
      value && typeof value === "object" && !Array.isArray(value) && prefix.split(".").length < 4
        ? Object.entries(value).flatMap(([name, part]) => flat(part, prefix ? `${prefix}.${name}` : name))
        : [[prefix, value]];
    const each = runs.map(({ record: { settings, data, changed, format_version, run_id, kept_step, reference, ...rest } }) => {
      const sets = Object.entries(data ?? {}).map(([name, { rows, fingerprint }]) => [`data.${name}`, `${shown(rows)} rows (${shown(fingerprint).slice(0, 8)})`]);
      return new Map([...flat(settings, ""), ...sets, ...(reference ? [["reference", reference.slice(0, 8)]] : []), ...flat(rest, "")]);
    });
    const rows = [...new Set(each.flatMap((values) => [...values.keys()]))].map((name) => [name, ...each.map((values) => values.get(name))]);
    const isChanged = (name) => runs.some((run) => run.record.changed?.includes(name.split(".")[0]));
    const modelsDiffer = differ(runs.map((run) => run.record.model?.name));
    const tellsApart = ([name, ...values]) => {
      if (INCIDENTAL.test(name) || (modelsDiffer && name.startsWith("model.config."))) return false;
      // What only some runs have, such as a method's settings, counts where it was chosen.
      return differ(isChanged(name) || CHOSEN.test(name) ? values : values.filter((value) => value !== undefined));
    };
    const first = rows.filter(compares ? tellsApart : ([name]) => name === "command" || isChanged(name));
    section(
      compares ? "Settings that differ" : "Settings",
      element("div", "card chosen", first.length ? table(first, { byRun: true, show: exactly }) : "None."),
      element("details", "", element("summary", "", "All settings, the model and versions"), element("div", "card", table(rows, { byRun: true, marks: true, show: exactly }))),
    );
  }

  (compares ? [header, settings, charts, groups, samples, data] : [header, charts, groups, samples, data, settings]).forEach((part) => part());
})();
