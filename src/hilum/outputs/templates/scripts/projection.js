// Each point is a link to its picture. With JavaScript, the picture opens beside the plot instead.
const points = [...document.querySelectorAll("#plot a")];
const selection = document.querySelector("#selection");

function showPoint(point) {
  document.querySelector("#plot .selected")?.classList.remove("selected");
  point.classList.add("selected");
  const link = selection.querySelector("a");
  const image = selection.querySelector("img");
  link.hidden = false;
  link.href = image.src = point.getAttribute("href");
  image.alt = selection.querySelector("figcaption").textContent = point.querySelector("title").textContent;
}

function applyColoring({ values, indices }) {
  points.forEach((point, index) => {
    point.querySelector("circle").style.fill = colors[indices[index]];
  });
  const entries = values.map((value, index) => {
    const entry = document.createElement("span");
    const swatch = document.createElement("i");
    swatch.style.background = colors[index];
    entry.append(swatch, value || "(blank)");
    return entry;
  });
  document.querySelector("#legend").replaceChildren(...entries);
}

document.querySelector("#plot").addEventListener("click", (event) => {
  const point = event.target.closest("a");
  if (point && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    showPoint(point);
  }
});

const coloringMenu = document.querySelector("#coloring");
if (coloringMenu) {
  coloringMenu.addEventListener("change", () => applyColoring(colorings[coloringMenu.selectedIndex]));
  applyColoring(colorings[coloringMenu.selectedIndex]);
}
