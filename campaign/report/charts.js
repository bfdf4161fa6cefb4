"use strict";
// Elements and charts. A string only ever becomes a text node.

const COLOURS = ["#2a7d5f", "#d9772b", "#3f6fb5", "#a04a8f", "#b59a2a", "#c2453d", "#5aa5b0", "#777777"];
const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "rect", "text", "title"]);

function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== false && child !== ""));
  return node;
}

function figure(value) {
  if (value === null || value === undefined) return "none";
  return Math.abs(value) >= 1000 ? Intl.NumberFormat("en", { notation: "compact" }).format(value) : String(+value.toPrecision(3));
}

// One series for each figure whose name begins with `prefix`.
function seriesOf(rows, prefix, label = (name) => name) {
  const names = [...new Set(rows.flatMap(Object.keys))].filter((key) => key === prefix || key.startsWith(prefix + "/")).sort();
  return names.map((key, i) => ({
    name: label(key.slice(prefix.length + 1)),
    colour: COLOURS[i % COLOURS.length],
    points: thinned(rows.filter((row) => key in row).map((row) => [row.step, row[key]])),
  }));
}

// A long run is drawn as the means of at most 300 stretches.
function thinned(points) {
  const size = Math.ceil(points.length / 300), means = [];
  for (let i = 0; i < points.length; i += size) {
    const some = points.slice(i, i + size);
    means.push([0, 1].map((axis) => some.reduce((sum, point) => sum + point[axis], 0) / some.length));
  }
  return means;
}

function ticks(low, high, whole) {
  const rough = (high - low) / 4, unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, unit * [1, 2, 5, 10].find((n) => n * unit >= rough));
  const first = Math.floor(low / step), last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, i) => (first + i) * step);
}

function legend(series) {
  return el("div", { class: "legend" }, series.filter((one) => one.name).map((one) =>
    el("span", {}, el("i", { style: `background:${one.colour};opacity:${one.faint ? 0.35 : 1}` }), one.name)));
}

function chart(title, series, { wide = false, empty = "None.", unit = "update", top = -Infinity } = {}) {
  const points = series.flatMap((one) => one.points);
  if (!points.length) return el("figure", {}, el("h3", {}, title), el("p", { class: "quiet" }, empty));
  const [width, height, left, bottom] = [wide ? 760 : 370, wide ? 230 : 160, 40, 20];
  const values = points.map((point) => point[1]), low = Math.min(0, ...values), high = Math.max(top, ...values);
  const ys = ticks(low, high > low ? high : low + 1);
  const lastStep = Math.max(1, ...points.map((point) => point[0]));
  const x = (step) => left + (step / lastStep) * (width - left - 12);
  const y = (value) => 8 + (1 - (value - ys[0]) / (ys.at(-1) - ys[0])) * (height - bottom - 8);
  const drawing = el("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ys.map((value) => [
      el("line", { x1: left, x2: width - 12, y1: y(value), y2: y(value), class: "grid" }),
      el("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, figure(value))]),
    ticks(0, lastStep, true).filter((step) => step <= lastStep).map((step) =>
      el("text", { x: x(step), y: height - 3, "text-anchor": "middle" }, figure(step))),
    series.map((one) => el("g", { opacity: one.faint ? 0.35 : 1 },
      el("path", { d: "M" + one.points.map(([a, b]) => `${x(a)},${y(b)}`).join("L"), stroke: one.colour, fill: "none", "stroke-width": one.dots ? 2.5 : 1.5 }),
      one.points.map(([a, b]) => el("circle", { cx: x(a), cy: y(b), r: one.dots ? 4 : 2.5, fill: one.dots || one.points.length < 2 ? one.colour : "transparent" },
        el("title", {}, `${one.name} at ${unit} ${figure(a)}: ${figure(b)}`))))));
  return el("figure", wide ? { class: "wide" } : {}, el("h3", {}, title), drawing, legend(series));
}

// One bar, divided by the share that each figure under `prefix` has of the total.
function shares(title, rows, prefix) {
  const parts = seriesOf(rows, prefix).map((one) => ({ ...one, mean: rows.reduce((sum, row) => sum + (row[`${prefix}/${one.name}`] ?? 0), 0) / rows.length }));
  const total = parts.reduce((sum, part) => sum + part.mean, 0) || 1;
  return [el("h3", {}, title),
    el("div", { class: "bar" }, parts.map((part) => el("i", { style: `background:${part.colour};width:${(100 * part.mean) / total}%` }))),
    legend(parts.filter((part) => part.mean > total / 200).map((part) => ({ ...part, name: `${part.name} ${figure(part.mean)} s` })))];
}
