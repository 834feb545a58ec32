// Builds the report from the runs' data. Users' text only ever becomes text nodes.
(() => {
  const runs = JSON.parse(document.getElementById("runs").textContent);
  const main = document.querySelector("main");
  const COLOURS = ["#2f6fed", "#e8710a", "#12a06b", "#c93f8f", "#7d5ce0", "#a08a00", "#0e9cb5", "#d6453d"];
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
  const NEVER_CHARTED = /^(epoch|total_flos|train_.*)$|num_tokens$|runtime$|(samples|steps)_per_second$/;
  const FOLDED = /(logits|logps)\/|.entropy$|^(clip_ratio|sampling)\/|^rewards\/.*\/std$|^completions\/.*terminated_length$/;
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

  function table(rows, heads) {
    const lines = rows.map(([name, ...values]) => {
      const differs = heads && new Set(values.map((value) => JSON.stringify(value))).size > 1;
      const cells = values.map((value) => element("td", "", shown(value)));
      return element("tr", differs && heads.marks ? "differs" : "", element("th", "", name), ...cells);
    });
    const head = heads && runs.length > 1 ? [element("tr", "", ...["", ...runs.map((run) => run.name)].map((name) => element("th", "", name)))] : [];
    return element("table", "facts", ...head, ...lines);
  }

  function section(title, ...children) {
    main.append(element("h2", "", title), ...children);
    return children[0];
  }

  function plot(parent, title, axis, series, data, xScale = {}) {
    const holder = element("div");
    parent.append(element("div", "card", element("h3", "", title), holder));
    const style = getComputedStyle(document.documentElement);
    const rule = { stroke: style.getPropertyValue("--rule"), width: 1 };
    const look = { stroke: style.getPropertyValue("--faint"), grid: rule, ticks: rule, font: "11px system-ui, sans-serif" };
    const wholeOnly = (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? shown(tick) : ""));
    const isAllZero = data.slice(1).every((line) => line.every((value) => !value)); // uPlot would go up to 100
    const yScale = xScale.range ? { range: (_, __, most) => [0, most * 1.05] } : isAllZero || title.startsWith("Share of") ? { range: [0, 1] } : {};
    const chart = new uPlot(
      {
        legend: { markers: { dash: (self, at) => (self.series[at].dash ? "dashed" : "solid") } },
        width: holder.clientWidth || 340,
        height: 200,
        scales: { x: { time: false, ...xScale }, y: yScale },
        axes: [{ ...look, size: 28, values: wholeOnly }, { ...look, size: 56, values: (_, ticks) => ticks.map(shown) }],
        series: [{ label: axis }, ...series.map((it) => ({ value: (_, value) => shown(value), ...it }))],
      },
      data,
      holder,
    );
    new ResizeObserver(() => holder.clientWidth && chart.setSize({ width: holder.clientWidth, height: 200 })).observe(holder);
  }

  function chart(parent, title, names) {
    const lines = runs.flatMap((run, number) =>
      names.flatMap((name, place) =>
        [name, `eval_${name}`].filter((key) => run.lines[key]).map((key) => ({ run, number, place, key, isEval: key.startsWith("eval_") })),
      ),
    );
    if (!lines.length) return;
    const series = lines.map(({ run, number, place, key, isEval }) => {
      const colour = COLOURS[(runs.length > 1 ? number : names.length > 1 ? place : Number(isEval)) % COLOURS.length];
      const label = `${isEval ? "eval" : "train"}${names.length > 1 ? ` ${key.split("/").at(-1)}` : ""}`;
      return {
        label: runs.length > 1 ? `${run.name}, ${label}` : label,
        stroke: colour,
        width: 1.6,
        dash: isEval ? [5, 4] : runs.length > 1 && place ? [1, 3] : undefined,
        spanGaps: true,
        points: { show: run.lines[key].length < (isEval ? 60 : 3), size: 5, fill: colour },
      };
    });
    const columns = lines.map(({ run, key }) => [0, 1].map((axis) => run.lines[key].map((point) => point[axis])));
    plot(parent, title, "step", series, uPlot.join(columns));
  }

  function header() {
    document.title = runs.map((run) => run.name).join(" · ");
    main.append(element("h1", "", document.title));
    const last = (run, name) => run.lines[name]?.at(-1)[1];
    const steps = (run) => {
      const taken = Math.max(0, ...Object.values(run.lines).map((line) => line.at(-1)[0]));
      return run.record.total_steps ? `${shown(taken)} of ${shown(run.record.total_steps)}` : taken;
    };
    const figures = [
      ["Steps", steps],
      ["Reward", (run) => last(run, "reward")],
      ["Eval reward", (run) => last(run, "eval_reward")],
      ["Loss", (run) => last(run, "loss")],
      ["Eval loss", (run) => last(run, "eval_loss")],
      ["Eval reward accuracy", (run) => last(run, "eval_rewards/accuracies")],
      ["Eval accuracy", (run) => last(run, "eval_accuracy")],
      ["Tokens", (run) => last(run, "num_tokens") || undefined],
      ["Seconds", (run) => last(run, "train_runtime")],
    ]
      .map(([name, of]) => [name, ...runs.map(of)])
      .filter(([, ...values]) => values.some((value) => value !== undefined));
    if (runs.length > 1) return main.append(element("div", "figures", element("div", "card", table(figures, {}))));
    const { trainer, model } = runs[0].record;
    const cards = figures.map(([name, value]) => element("div", "card", element("span", "faint", name), element("b", "", shown(value))));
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
    others.filter((name) => !isFolded(name)).forEach((name) => chart(grid, name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " "), [name]));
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
      for (const { step, samples } of runs.length > 1 ? run.samples.slice(-1) : run.samples)
        for (const [prompt, answer] of samples)
          byPrompt.set(prompt, [...(byPrompt.get(prompt) ?? []), [`${runs.length > 1 ? `${run.name}, ` : ""}step ${step}`, answer]]);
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
    const label = ({ run, step, is_training: isTraining }) => `${runs.length > 1 ? `${run.name}, ` : ""}step ${shown(step)}, ${isTraining ? "train" : "eval"}`;
    const choice = element("select", "", ...batches.map((batch) => element("option", "", label(batch))));
    const cards = element("div", "groups");
    choice.ariaLabel = "The step of the groups";
    choice.selectedIndex = batches.length - 1;
    choice.onchange = () => cards.replaceChildren(...batches[choice.selectedIndex].groups.map((group) => groupCard(batches[choice.selectedIndex], group)));
    section("Sampled groups", choice, cards).onchange();
  }

  function data() {
    const sets = runs.flatMap((run) => Object.entries(run.record.data ?? {}).map(([name, facts]) => [runs.length > 1 ? `${run.name}: ${name}` : name, facts]));
    if (!sets.length) return;
    const grid = section("Data", element("div", "grid wide"));
    for (const [name, { lengths, tree_tokens: kept, ...facts }] of sets) {
      const rows = Object.entries(facts).map(([key, value]) => [key.replaceAll("_", " "), value]);
      if (kept) rows.push(["tokens saved by the tree", `${shown(facts.tokens - kept)} (${Math.round(100 - (100 * kept) / facts.tokens)}%)`]);
      grid.append(element("div", "card", element("h3", "", name), table(rows)));
      if (!lengths) continue;
      const { bin_width: width, counts } = lengths;
      const bars = { label: "sequences", fill: COLOURS[0], width: 0, paths: uPlot.paths.bars({ size: [0.9], align: -1 }), points: { show: false } };
      plot(grid, `${name}: lengths`, "tokens, up to", [bars], [counts.map((_, bin) => (bin + 1) * width), counts], { range: [0, counts.length * width] });
    }
  }

  function settings() {
    const flat = (value, prefix) =>
      value && typeof value === "object" && !Array.isArray(value) && prefix.split(".").length < 4
        ? Object.entries(value).flatMap(([name, part]) => flat(part, prefix ? `${prefix}.${name}` : name))
        : [[prefix, value]];
    const each = runs.map(({ record: { settings, data, changed, format_version, run_id, ...rest } }) => {
      const fingerprints = Object.entries(data ?? {}).map(([name, facts]) => [`data.${name}`, facts.fingerprint]);
      return new Map([...flat(settings, ""), ...fingerprints, ...flat(rest, "")]);
    });
    const rows = [...new Set(each.flatMap((values) => [...values.keys()]))].map((name) => [name, ...each.map((values) => values.get(name))]);
    const differs = ([, ...values]) => new Set(values.map((value) => JSON.stringify(value ?? null))).size > 1;
    const isChanged = ([name]) => name === "command" || runs[0].record.changed?.includes(name.split(".")[0]);
    const isMeasured = ([name]) => /^memory\..*_bytes$/.test(name); // these differ between any two runs
    const first = rows.filter(runs.length > 1 ? (row) => differs(row) && !isMeasured(row) : isChanged);
    section(
      runs.length > 1 ? "Settings that differ" : "Settings",
      element("div", "card chosen", first.length ? table(first, {}) : "None."),
      element("details", "", element("summary", "", "All settings, the model and versions"), element("div", "card", table(rows, { marks: true }))),
    );
  }

  [header, charts, groups, samples, data, settings].forEach((part) => part());
})();
