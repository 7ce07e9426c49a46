const body = document.querySelector("#cases tbody");
const headers = [...document.querySelectorAll("#cases th")];
headers.forEach((header, column) => header.addEventListener("click", () => {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const number = (text) => Number(text.replace("−", "-"));
  const order = header.classList.contains("number") ? (a, b) => number(a) - number(b) : new Intl.Collator().compare;
  const rows = [...body.rows].map((row) => [row.cells[column].textContent, row]);
  rows.sort(([a], [b]) => !a - !b || sign * order(a, b)); // Empty cells go last either way.
  body.append(...rows.map(([, row]) => row));
}));
