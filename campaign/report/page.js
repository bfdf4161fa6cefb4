// The page itself.

const { name, settings, status, updates, evaluations, groups, texts } = JSON.parse(document.getElementById("data").textContent);
const heldOut = seriesOf(evaluations, "eval/harness_reward", (harness) => `${harness}, held out`);
const training = seriesOf(updates, "train/harness_reward", (harness) => `${harness}, training`);
const scores = status.evaluations.map((one) => one.reward);
const facts = {
  "held-out reward": scores.length > 1 ? `${figure(scores[0])} → ${figure(scores.at(-1))}` : figure(scores[0]),
  updates: `${status.step} of ${status.steps}`,
  rollouts: figure(Object.values(status.outcomes).reduce((a, b) => a + b, 0)),
  "tokens trained": figure(status.trained_tokens),
  "seconds an update": figure(status.seconds_per_update),
};

document.title = `${name}: arborl`;
document.body.append(el("main", {},
  el("header", {},
    el("div", {}, el("h1", {}, name), el("p", { class: "quiet" }, `${settings.model}, ${settings.algorithm.toUpperCase()}, ${status.state}`)),
    Object.entries(facts).map(([label, value]) => el("div", { class: "fact" }, el("strong", {}, value), label))),
  el("div", { class: "charts" },
    chart("Reward", [...training.map((one) => ({ ...one, faint: heldOut.length })), ...heldOut.map((one) => ({ ...one, dots: true }))], { wide: true }),
    el("figure", {},
      shares("What the last ten updates waited for", updates.slice(-10), "time/waiting"),
      shares("Where their rollouts' time went", updates.slice(-10), "time/rollout"),
      status.bottleneck && el("p", {}, el("strong", {}, `Bottleneck: ${status.bottleneck}. `), `${status.advice}.`)),
    chart("Sampler gap, in log-probability", seriesOf(updates, "learner/sampler_gap")),
    chart(`Staleness, in updates (at most ${settings.max_staleness})`, seriesOf(updates, "batch/staleness")),
    chart("Tokens dropped, by reason", seriesOf(updates, "batch/dropped_tokens"), { empty: "No token was dropped." })),
  el("h2", {}, "Rollouts"),
  browser(groups, texts),
  el("h2", {}, "More"),
  el("div", { class: "charts" },
    chart("Outcomes", seriesOf(updates, "train/outcomes")),
    chart("Gradient norm", seriesOf(updates, "learner/grad_norm")),
    chart("Tokens computed", ["packed", "path"].flatMap((kind, i) =>
      seriesOf(updates, `batch/${kind}_tokens`, () => (i ? "as sequences" : "on trees")).map((one) => ({ ...one, colour: COLOURS[i] })))))));
