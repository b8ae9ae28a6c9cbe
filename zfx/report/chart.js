// Device memory and the streams' work, on one time axis.
const LEFT = 76, TOP = 22, MEMORY_HEIGHT = 170, LANE = 24, GAP = 10, AXIS = 20;
const LANES_TOP = TOP + MEMORY_HEIGHT + GAP;
// A device far larger than the step would flatten the chart, so then its capacity is only written.
const showsCapacity = data.capacity !== null && data.capacity <= 8 * data.peak;
const ceiling = 1.12 * Math.max(data.peak, showsCapacity ? data.capacity : 0) || 1;
const lanes = Object.entries(data.streams);
const canvas = byId("chart");
let view = [0, data.seconds];
let drag = null;

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const xOf = (time) => LEFT + ((time - view[0]) / (view[1] - view[0])) * (canvas.clientWidth - LEFT);
const timeAt = (x) => view[0] + (Math.max(x - LEFT, 0) / (canvas.clientWidth - LEFT)) * (view[1] - view[0]);
const yOf = (bytes) => TOP + MEMORY_HEIGHT * (1 - bytes / ceiling);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function scaled(value, units, digits) {
  const [factor, unit] = units.find(([factor]) => value >= factor) ?? units.at(-1);
  return value ? `${+(value / factor).toPrecision(digits)} ${unit}` : "0";
}
const size = (bytes) => scaled(bytes, [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]], 3);
const duration = (seconds, digits = 3) => scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]], digits);

function ticks(from, to, most) {
  const power = 10 ** Math.floor(Math.log10((to - from) / most));
  const step = [1, 2, 5, 10].map((n) => n * power).find((step) => (to - from) / step <= most);
  const first = Math.ceil(from / step);
  return step ? Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step) : [];
}

// The index of the last entry that starts at or before `time`.
function latest(entries, time) {
  let [low, high] = [0, entries.length];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (entries[middle][0] <= time) low = middle;
    else high = middle;
  }
  return low;
}

const visible = (entries) => entries.slice(latest(entries, view[0]), latest(entries, view[1]) + 1);

// Of the points within one pixel only the highest and the last matter.
function thinned(points) {
  const columns = new Map();
  for (const point of points) {
    const x = Math.floor(xOf(point[0])), highest = columns.get(x)?.[0] ?? point;
    columns.set(x, [sum(point.slice(1)) > sum(highest.slice(1)) ? point : highest, point]);
  }
  return [...columns.values()].flat();
}

function drawMemory(pen, width) {
  const points = thinned(visible(data.memory));
  for (let kind = data.kinds.length; kind > 0; kind--) {
    pen.beginPath();
    pen.moveTo(LEFT, yOf(0));
    points.forEach((point, i) => {
      const y = yOf(sum(point.slice(1, kind + 1)));
      pen.lineTo(Math.max(xOf(point[0]), LEFT), y);
      pen.lineTo(i + 1 < points.length ? xOf(points[i + 1][0]) : width, y);
    });
    pen.lineTo(width, yOf(0));
    pen.fillStyle = color(data.kinds[kind - 1]);
    pen.fill();
  }
}

function drawCapacity(pen, width) {
  const y = showsCapacity ? Math.round(yOf(data.capacity)) : TOP;
  const spare = data.capacity - data.peak;
  const text = `${data.device}: ${size(data.capacity)}, ${size(Math.abs(spare))} ${spare < 0 ? "too little" : "to spare"}`;
  const length = pen.measureText(text).width + 10;
  pen.fillStyle = color("card");
  pen.fillRect(width - length - 4, y - 16, length, 15);
  pen.fillStyle = color(spare < 0 ? "minus" : "ink");
  pen.fillText(text, width - length + 1, y - 8);
  for (let x = LEFT; showsCapacity && x < width; x += 10) pen.fillRect(x, y - 1, 6, 2);
}

function drawLane(pen, stream, tasks, y, width) {
  const fill = color(stream) || color("transfer");
  pen.fillStyle = color("page");
  pen.fillRect(LEFT, y, width, LANE - 4);
  // Work too short to see joins its neighbours in one bar, so that a busy stream looks solid.
  const bars = [];
  for (const [start, stop, , op, module] of visible(tasks)) {
    const bar = { from: Math.max(xOf(start), LEFT - 1), to: Math.min(xOf(stop), width), label: `${op} ${module}` };
    const last = bars.at(-1);
    bar.isCrumb = bar.to - bar.from < 10;
    if (bar.to < LEFT) continue;
    if (last?.isCrumb && bar.isCrumb && bar.from - last.to < 0.5) last.to = bar.to;
    else bars.push(bar);
  }
  for (const { from, to, label, isCrumb } of bars) {
    pen.fillStyle = fill;
    pen.fillRect(from, y, isCrumb ? Math.max(to - from, 0.7) : to - from - 0.6, LANE - 4);
    if (!isCrumb && to - from > 40) {
      pen.fillStyle = "#fff";
      pen.fillText(label.slice(0, Math.floor((to - from - 8) / 6)), from + 4, y + LANE / 2 - 2, to - from - 8);
    }
  }
}

function drawChart() {
  const width = canvas.clientWidth, bottom = LANES_TOP + lanes.length * LANE;
  canvas.style.height = `${bottom + AXIS}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, (bottom + AXIS) * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  [pen.font, pen.textBaseline] = ["11px system-ui, sans-serif", "middle"];
  const label = (text, x, y, align) => {
    [pen.fillStyle, pen.textAlign] = [color("faint"), align];
    pen.fillText(text, x, y);
    pen.textAlign = "left";
  };
  for (const bytes of ticks(0, ceiling, 5)) {
    pen.fillStyle = color("rule");
    pen.fillRect(LEFT, Math.round(yOf(bytes)), width, 1);
    label(size(bytes), LEFT - 8, yOf(bytes), "right");
  }
  drawMemory(pen, width);
  if (data.capacity !== null) drawCapacity(pen, width);
  lanes.forEach(([stream, tasks], i) => {
    drawLane(pen, stream, tasks, LANES_TOP + i * LANE, width);
    label(stream.replace("_", " "), LEFT - 8, LANES_TOP + (i + 0.5) * LANE - 2, "right");
  });
  for (const [phase, [start, stop]] of Object.entries(data.phases)) {
    const [from, to] = [Math.max(xOf(start), LEFT), Math.min(xOf(stop), width)];
    if (to <= from) continue;
    pen.fillStyle = color("faint");
    pen.fillRect(Math.round(from), 2, 1, TOP + MEMORY_HEIGHT - 2);
    if (to - from > 56) label(phase, from + 6, 9, "left");
  }
  for (const time of ticks(view[0], view[1], width / 110)) {
    if (xOf(time) < width - 24) label(duration(time, 7), xOf(time), bottom + 9, "center");
  }
  if (drag) {
    pen.fillStyle = `${color("accent")}33`;
    pen.fillRect(drag[0], TOP, drag[1] - drag[0], bottom - TOP);
  }
  byId("reset").hidden = view[0] === 0 && view[1] === data.seconds;
}

function taskAt(x, y) {
  const tasks = lanes[Math.floor((y - LANES_TOP) / LANE)]?.[1];
  if (!tasks || x < LEFT) return null;
  const index = latest(tasks, timeAt(x));
  return tasks.slice(index, index + 2).find(([start, stop]) => xOf(start) - 2 <= x && x <= xOf(stop) + 2);
}

function tooltipAt(x, y) {
  if (x >= LEFT && y < LANES_TOP) {
    const held = data.memory[latest(data.memory, timeAt(x))].slice(1);
    const kinds = data.kinds.map((kind, i) => `${kind}: ${size(held[i])}`).reverse();
    return [`${size(sum(held))} at ${duration(timeAt(x))}`, ...kinds].join("\n");
  }
  const [start, stop, , op, module, bytes] = taskAt(x, y) ?? [];
  return op ? `${op} ${module}\n${duration(stop - start)}${bytes === null ? "" : `, ${size(bytes)}`}` : "";
}

function zoom(from, to) {
  if (to - from > 1e-7) view = [Math.max(from, 0), Math.min(to, data.seconds)];
  drawChart();
}

canvas.onpointerdown = (event) => {
  drag = [event.offsetX, event.offsetX];
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = ({ offsetX, offsetY, clientX, clientY }) => {
  const tooltip = byId("tooltip");
  tooltip.textContent = drag ? "" : tooltipAt(offsetX, offsetY);
  tooltip.hidden = !tooltip.textContent;
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${clientY + 14}px`;
  if (drag) {
    drag[1] = offsetX;
    drawChart();
  }
};
canvas.onpointerup = ({ offsetX, offsetY }) => {
  const [from, to] = (drag ?? [offsetX, offsetX]).sort((a, b) => a - b);
  drag = null;
  if (to - from > 4) return zoom(timeAt(from), timeAt(to));
  drawChart();
  const task = taskAt(offsetX, offsetY);
  if (task) revealNode(task[2]);
};
canvas.onpointerleave = canvas.onpointercancel = () => {
  [drag, byId("tooltip").hidden] = [null, true];
};
byId("reset").onclick = () => zoom(0, data.seconds);
for (const kind of data.kinds) {
  const swatch = element("i", "");
  swatch.style.background = `var(--${kind})`;
  byId("legend").appendChild(element("span", "")).append(swatch, kind);
}
addEventListener("resize", drawChart);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawChart);
drawChart();
