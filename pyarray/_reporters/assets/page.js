const body = document.querySelector("tbody");
const rows = [...body.rows];
const headers = [...document.querySelectorAll("th")];
const collator = new Intl.Collator(undefined, { numeric: true });

headers.forEach((header, column) => header.addEventListener("click", () => {
  const numeric = header.classList.contains("number");
  const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
  const compare = numeric
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => collator.compare(a.textContent, b.textContent);
  rows.sort((a, b) => (descending ? -1 : 1) * compare(a.cells[column], b.cells[column]));
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.ariaSort = descending ? "descending" : "ascending";
  body.replaceChildren(...rows);
}));

document.querySelector("input").addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.querySelector("output").value = `${shown} of ${rows.length} rows`;
});
