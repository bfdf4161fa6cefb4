// The browser of rollouts: a list of groups, and two siblings side by side.

function look(call) {
  return (call.dropped ? "dropped" : "trained") + (call.withheld ? " withheld" : "");
}

// Each call lies one step right of its parent. A second child, or a new root, takes a new lane.
function tree(calls, open) {
  const places = [], continued = new Set();
  let lanes = 0;
  calls.forEach((call, i) => {
    const parent = places[call.parent];
    places[i] = [parent ? parent[0] + 1 : 0, parent && !continued.has(call.parent) ? parent[1] : lanes++];
    continued.add(call.parent);
  });
  const at = (i) => places[i].map((n) => 14 + 32 * n), width = 32 * Math.max(1, ...places.map((place) => place[0] + 1));
  return el("div", { class: "tree" }, el("svg", { width, height: 32 * Math.max(1, lanes) - 4 },
    calls.map((call, i) => call.parent !== null && el("path", { d: `M${at(call.parent)}V${at(i)[1]}H${at(i)[0]}` })),
    calls.map((call, i) => el("g", { class: look(call), click: () => open(i) },
      el("circle", { cx: at(i)[0], cy: at(i)[1], r: 11 }),
      el("text", { x: at(i)[0], y: at(i)[1] + 4, "text-anchor": "middle" }, String(i))))));
}

const USES = { train: "trained", eval: "held out", rig: "a trial of the rigger's" };
const WITHHELD = { blocked: "withheld from the harness: a contract blocked it", turn: "withheld from the harness: the user's next turn answered it" };

function callView(call, i, rollout, texts) {
  const [shared, added, sampled] = call.tokens;
  const use = call.dropped ? `not trained: ${call.dropped.replaceAll("_", " ")}` : USES[rollout.split];
  const messages = call.messages.map(([role, text]) => texts[text].length > 600
    ? el("details", {}, el("summary", {}, `${role}: ${texts[text].slice(0, 70)}`), el("pre", {}, texts[text]))
    : el("pre", {}, el("b", {}, `${role} `), texts[text]));
  const opening = call.parent === null ? messages.splice(0, messages.length - 1) : [];
  return el("section", { class: "call" },
    el("h4", {}, `call ${i}: ${shared} tokens shared, ${added} new, ${sampled} sampled by version ${call.versions.join(" and ") || "none"}`),
    opening.length ? el("details", {}, el("summary", {}, `${opening.length} earlier in the prompt`), opening) : "",
    messages,
    el("div", { class: `reply ${look(call)}` },
      el("b", {}, call.withheld ? `${use}, ${WITHHELD[call.withheld] ?? "withheld"}` : use), el("pre", {}, texts[call.reply]),
      el("div", { class: "tokens" }, call.logprobs.map((logprob) =>
        el("i", { title: `log-probability ${logprob}`, style: `opacity:${1 - 0.85 * Math.exp(logprob)}` })))));
}

function rolloutView(rollout, texts) {
  const calls = rollout.calls.map((call, i) => callView(call, i, rollout, texts));
  return [
    el("p", {}, el("strong", {}, `reward ${figure(rollout.reward)}`), rollout.completion !== null && `, completion ${figure(rollout.completion)}.`,
      ` ${rollout.id}, ${rollout.outcome}, ${figure(rollout.seconds)} s. ${rollout.detail}`),
    texts[rollout.variant] && el("details", { class: "variant" }, el("summary", {}, `variant: ${texts[rollout.variant].slice(0, 70)}`), el("pre", {}, texts[rollout.variant])),
    tree(rollout.calls, (i) => calls[i].scrollIntoView({ block: "nearest", behavior: "smooth" })),
    ...calls,
    rollout.more_calls ? el("p", { class: "quiet" }, `${rollout.more_calls} more calls. \`arborl show\` has them all.`) : "",
    el("h4", {}, "the verifier's output"), el("pre", { class: "verifier" }, texts[rollout.verifier] || "(none)"),
    el("details", {}, el("summary", {}, "the harness's output"), el("pre", {}, texts[rollout.output])),
  ];
}

function column(group, first, texts) {
  const body = el("div", {}), buttons = group.map((rollout, i) => el("button", { click: () => show(i), title: rollout.id }, figure(rollout.reward)));
  function show(chosen) {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
    body.replaceChildren(...rolloutView(group[chosen], texts));
  }
  show(first);
  return el("article", {}, el("div", { class: "siblings" }, buttons), body);
}

function browser(groups, texts) {
  if (!groups.length) return el("p", { class: "quiet" }, "No rollouts yet.");
  const pair = el("div", { class: "pair" });
  const buttons = groups.map(([first, ...rest], i) => el("button", { click: () => show(i) },
    el("b", {}, `${{ eval: "held out at", rig: "round", train: "update" }[first.split]} ${first.step}`), ` ${first.harness}`, el("br", {}),
    first.task, texts[first.variant] && ", a variant"));
  function show(chosen) {
    const group = groups[chosen], order = [...group.keys()].sort((a, b) => (group[b].reward ?? -Infinity) - (group[a].reward ?? -Infinity));
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
    pair.replaceChildren(...[...new Set([order[0], order.at(-1)])].map((first) => column(group, first, texts)));
  }
  show(Math.max(0, groups.findIndex((group) => new Set(group.map((rollout) => rollout.reward)).size > 1)));
  return el("div", { class: "browser" }, el("nav", {}, buttons), pair);
}
