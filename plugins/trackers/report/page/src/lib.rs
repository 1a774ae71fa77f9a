//! The page that the `report` tracker and `roundpen report` write: a fixed script and style around
//! the data of one or more runs.
//!
//! The script puts that data into the document as text alone, so no name or text of a run can become
//! markup. This crate is built for both WebAssembly and the host, and so does no I/O.

mod curve;
mod history;
mod panels;
mod settings;
mod thinned;
mod timeline;

pub use history::{Budget, Heading, History};
pub use panels::Panel;
pub use timeline::At;

/// How every page begins.
pub const DOCTYPE: &str = "<!doctype html>\n";

const HEAD: &str = concat!(
    "<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; ",
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n",
    "<title>Roundpen</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>\n",
    include_str!("../web/style.css"),
    "</style>\n<body>\n<script type=\"application/json\" id=\"data\">[",
);
const TAIL: &str = concat!(
    "]</script>\n<script>\n\"use strict\";\n",
    include_str!("../web/elements.js"),
    include_str!("../web/runs.js"),
    include_str!("../web/plot.js"),
    include_str!("../web/curves.js"),
    include_str!("../web/panels.js"),
    include_str!("../web/table.js"),
    include_str!("../web/page.js"),
    "</script>\n</body>\n</html>\n",
);

/// One run's part of a page, from [`History::render`].
pub struct RunData(String);

impl RunData {
    fn new(json: &str) -> Self {
        // Without a `<`, nothing in the data can end its element.
        Self(json.replace('<', "\\u003c"))
    }
}

/// The text of the page that shows `runs`, piece by piece.
pub fn page(runs: &[RunData]) -> impl Iterator<Item = &str> {
    let data = runs.iter().flat_map(|run| [",", &run.0]).skip(1);
    [DOCTYPE, HEAD].into_iter().chain(data).chain([TAIL])
}
