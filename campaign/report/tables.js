// Checklists' items, and the rigger's work on each task.

function table(headings, rows) {
  return el("div", { class: "scroll" }, el("table", {},
    el("thead", {}, el("tr", {}, headings.map((heading) => el("th", {}, heading)))),
    el("tbody", {}, rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell)))))));
}

function rate(value) {
  if (value === null) return "";
  return el("span", { class: "rate" }, el("span", {}, el("i", { style: `width:${100 * value}%` })), `${Math.round(100 * value)}%`);
}

function itemsView({ rows, more }) {
  return el("figure", { class: "wide items" }, el("h3", {}, "Each item's pass rate, in the first and the last third of its rollouts"),
    table(["kind / turn / item", "rollouts", "early", "late"], rows.map((row) => [row.item, figure(row.rollouts), rate(row.early), rate(row.late)])),
    more ? el("p", { class: "quiet" }, `${more} more items, none of which was tried more often.`) : "");
}

function variantName(number) {
  return number ? `variant ${number}` : "as it came";
}

function taskView({ task, variants, kept, trials, earlier }, texts, unit) {
  const series = variants.map((_, number) => ({
    name: variantName(number), colour: COLOURS[number % COLOURS.length], dots: true,
    points: trials.filter((trial) => trial.variant === number && trial.rollouts).map((trial) => [trial.step, trial.rate]),
  })).filter((one) => one.points.length);
  return [
    el("div", {}, chart(`Success rate of ${task}`, series, { unit, top: 1 }),
      variants.slice(1).map((text, i) => el("details", i + 1 === kept ? { open: "" } : {},
        el("summary", {}, `${variantName(i + 1)}${i + 1 === kept ? ", in use" : ""}`), el("pre", {}, texts[text])))),
    el("figure", {}, table([unit, "what", "success", "verdict", "diagnosis"], trials.map((trial) => [
      String(trial.step), variantName(trial.variant), trial.rollouts ? rate(trial.rate) : "not run", texts[trial.verdict], texts[trial.diagnosis]])),
      earlier ? el("p", { class: "quiet" }, `${earlier} earlier trials are left out.`) : ""),
  ];
}

function riggerView({ steps, verdicts, changed, seen, tasks }, texts, unit) {
  const view = el("div", { class: "task" });
  const buttons = tasks.map(({ task, kept }, i) => el("button", { click: () => show(i) }, el("b", {}, task), el("br", {}), variantName(kept)));
  function show(chosen) {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
    view.replaceChildren(...taskView(tasks[chosen], texts, unit));
  }
  show(0);
  return el("section", { class: "rigger" }, el("h2", {}, "The rigger"),
    el("div", { class: "charts" },
      chart("Success rate", seriesOf(steps, "success"), { unit, top: 1 }),
      chart("Share of groups whose outcomes differ", seriesOf(steps, "teaching"), { unit, top: 1 }),
      el("figure", {}, el("h3", {}, `${changed} of ${seen} tasks have a variant`),
        table(["verdict", "trials"], Object.entries(verdicts).map(([verdict, count]) => [verdict, figure(count)])),
        seen > tasks.length ? el("p", { class: "quiet" }, `Below are the ${tasks.length} for which most were tried.`) : "")),
    el("div", { class: "browser" }, el("nav", {}, buttons), view));
}
