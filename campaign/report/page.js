// The page itself.

const { name, settings, status, updates, evaluations, items, rigger, is_search: isSearch, groups, texts } = JSON.parse(document.getElementById("data").textContent);
const heldOut = seriesOf(evaluations, "eval/harness_reward", (harness) => `${harness}, held out`);
const training = seriesOf(updates, "train/harness_reward", (harness) => `${harness}, training`);
const scores = status.evaluations.map((one) => one.reward);
const facts = isSearch ? { rounds: String(rigger.steps.length), "tasks with a variant": `${rigger.changed} of ${rigger.seen}` } : {
  "held-out reward": scores.length > 1 ? `${figure(scores[0])} → ${figure(scores.at(-1))}` : figure(scores[0]),
  updates: `${status.step} of ${status.steps}`,
  rollouts: figure(Object.values(status.outcomes).reduce((a, b) => a + b, 0)),
  "tokens trained": figure(status.trained_tokens),
  "seconds an update": figure(status.seconds_per_update),
};

// A figure in training and held out, or nothing if the run has no such figure.
function both(title, name, options) {
  const held = seriesOf(evaluations, `eval/${name}`, () => "held out").map((one) => ({ ...one, colour: COLOURS[1], dots: true }));
  const series = [...seriesOf(updates, `train/${name}`, () => "training"), ...held];
  return series.length > 0 && chart(title, series, options);
}

const signal = [
  updates.length > 0 && chart("Share of groups that teach", seriesOf(updates, "batch/teaching_groups"), { top: 1 }),
  both("Completion, by the task's own score", "completion", { top: 1 }),
  both("Coverage: items met, of all", "coverage", { top: 1 }),
  both("Density: items met in a turn", "density"),
  both("Diversity of a group's tool sequences, in bits", "diversity"),
  both("Process reward", "process", { top: 1 }),
  both("Process reward's agreement with outcomes", "process_agreement", { top: 1 }),
  items.rows.length > 0 && itemsView(items),
].filter(Boolean);

document.title = `${name}: arborl`;
document.body.append(el("main", {},
  el("header", {},
    el("div", {}, el("h1", {}, name), el("p", { class: "quiet" }, `${settings.model}, ${isSearch ? "the rigger's search" : `${settings.algorithm.toUpperCase()}, ${status.state}`}`)),
    Object.entries(facts).map(([label, value]) => el("div", { class: "fact" }, el("strong", {}, value), label))),
  !isSearch && el("div", { class: "charts" },
    chart("Reward", [...training.map((one) => ({ ...one, faint: heldOut.length })), ...heldOut.map((one) => ({ ...one, dots: true }))], { wide: true }),
    el("figure", {},
      shares("What the last ten updates waited for", updates.slice(-10), "time/waiting"),
      shares("Where their rollouts' time went", updates.slice(-10), "time/rollout"),
      status.bottleneck && el("p", {}, el("strong", {}, `Bottleneck: ${status.bottleneck}. `), `${status.advice}.`)),
    chart("Sampler gap, in log-probability", seriesOf(updates, "learner/sampler_gap")),
    chart(`Staleness, in updates (at most ${settings.max_staleness})`, seriesOf(updates, "batch/staleness")),
    chart("Tokens dropped, by reason", seriesOf(updates, "batch/dropped_tokens"), { empty: "No token was dropped." })),
  signal.length > 1 && [el("h2", {}, "What there is to learn from"), el("div", { class: "charts signal" }, signal)],
  rigger.tasks.length > 0 && riggerView(rigger, texts, isSearch ? "round" : "update"),
  el("h2", {}, "Rollouts"),
  browser(groups, texts),
  !isSearch && el("h2", {}, "More"),
  !isSearch && el("div", { class: "charts" },
    signal.length === 1 && signal,
    chart("Outcomes", seriesOf(updates, "train/outcomes")),
    chart("Gradient norm", seriesOf(updates, "learner/grad_norm")),
    chart("Tokens computed", ["packed", "path"].flatMap((kind, i) =>
      seriesOf(updates, `batch/${kind}_tokens`, () => (i ? "as sequences" : "on trees")).map((one) => ({ ...one, colour: COLOURS[i] })))))));
