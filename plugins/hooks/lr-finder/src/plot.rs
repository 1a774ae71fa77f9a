//! The loss over the logarithm of the learning rate, as a picture that every tracker can show.

pub const WIDTH: u32 = 560;
pub const HEIGHT: u32 = 320;
/// The edges of the plot area: left, right, top and bottom.
const AREA: [f64; 4] = [84.0, WIDTH as f64 - 24.0, 16.0, HEIGHT as f64 - 32.0];

type Colour = [u8; 3];
const GRID: Colour = [225; 3];
const TEXT: Colour = [70; 3];
const CURVE: Colour = [31, 111, 196];
const MARK: Colour = [214, 60, 44];

/// Each character as five rows of three pixels, one octal digit for each row.
const CHARACTERS: &str = "0123456789e-.";
const GLYPHS: [u16; 13] = [
    0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71122, 0o75757, 0o75717,
    0o74647, 0o00700, 0o00002,
];

struct Canvas(Vec<u8>);

impl Canvas {
    fn square(&mut self, (x, y): (f64, f64), size: u32, colour: Colour) {
        let corner = |centre: f64| (centre - f64::from(size - 1) / 2.0).round() as u32;
        for row in corner(y)..HEIGHT.min(corner(y) + size) {
            for column in corner(x)..WIDTH.min(corner(x) + size) {
                self.0[3 * (row * WIDTH + column) as usize..][..3].copy_from_slice(&colour);
            }
        }
    }

    fn line(&mut self, from: (f64, f64), to: (f64, f64), width: u32, colour: Colour) {
        let length = (to.0 - from.0).hypot(to.1 - from.1).ceil().max(1.0);
        for fraction in (0..=length as u32).map(|n| f64::from(n) / length) {
            let point = (from.0 + fraction * (to.0 - from.0), from.1 + fraction * (to.1 - from.1));
            self.square(point, width, colour);
        }
    }

    fn text(&mut self, text: &str, (centre, y): (f64, f64), colour: Colour) {
        let left = centre - 4.0 * text.len() as f64;
        for (letter, n) in text.chars().zip(0..) {
            let shape = CHARACTERS.find(letter).map_or(0, |i| GLYPHS[i]);
            for bit in (0..15).filter(|bit| shape >> (14 - bit) & 1 == 1) {
                let (column, row) = (f64::from(8 * n + 2 * (bit % 3)), f64::from(2 * (bit / 3)));
                self.square((left + column, y - 4.0 + row), 2, colour);
            }
        }
    }
}

/// RGB pixels, with the point `marked` labelled by its learning rate. `None` if the learning rate
/// did not rise.
pub fn draw(points: &[(f64, f64)], marked: Option<usize>) -> Option<Vec<u8>> {
    let (first, last) = (points.first()?.0.log10(), points.last()?.0.log10());
    if !(first.is_finite() && first < last) {
        return None;
    }
    let lowest = points.iter().map(|point| point.1).fold(f64::INFINITY, f64::min);
    let highest = points.iter().map(|point| point.1).fold(lowest, f64::max);
    // A loss that has diverged would flatten the rest of the curve.
    let start = points[0].1;
    let range = (highest - lowest).min(1.5 * (start - lowest).max(0.1 * start.abs())).max(1e-12);
    let [left, right, top, bottom] = AREA;
    let x_of = |exponent: f64| left + (exponent - first) / (last - first) * (right - left);
    let y_of = |loss: f64| bottom - ((loss - lowest) / range).min(1.0) * (bottom - top);
    let pixel_of = |(lr, loss): (f64, f64)| (x_of(lr.log10().clamp(first, last)), y_of(loss));

    let mut canvas = Canvas(vec![255; 3 * (WIDTH * HEIGHT) as usize]);
    let stride = ((last - first) / 9.0).ceil() as usize;
    for exponent in (first.ceil() as i32..=last.floor() as i32).step_by(stride) {
        let x = x_of(exponent.into());
        canvas.line((x, top), (x, bottom), 1, GRID);
        canvas.text(&format!("1e{exponent}"), (x, bottom + 16.0), TEXT);
    }
    for loss in (0..=4).map(|n| lowest + range * f64::from(n) / 4.0) {
        canvas.line((left, y_of(loss)), (right, y_of(loss)), 1, GRID);
        let is_plain = (0.01..1000.0).contains(&loss.abs());
        let label = if is_plain { format!("{loss:.3}") } else { format!("{loss:.2e}") };
        canvas.text(&label, (left / 2.0, y_of(loss)), TEXT);
    }
    points.windows(2).for_each(|pair| canvas.line(pixel_of(pair[0]), pixel_of(pair[1]), 2, CURVE));
    if let Some(point) = marked.map(|i| points[i]) {
        let (x, y) = pixel_of(point);
        canvas.square((x, y), 9, MARK);
        canvas.text(&format!("{:.1e}", point.0), (x - 40.0, y), MARK);
    }
    Some(canvas.0)
}
