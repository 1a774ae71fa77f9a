//! A batch of images as one picture.

/// The white line between two images.
const GAP: usize = 1;

/// How one sample holds an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub channels: usize,
    height: usize,
    width: usize,
    is_channels_last: bool,
}

impl Layout {
    /// From a sample's shape: a flat square, height and width, or those with channels first or
    /// last.
    pub fn of(shape: &[u64]) -> Option<Self> {
        let (channels, height, width, is_channels_last) = match *shape {
            [size] if size.isqrt().pow(2) == size => (1, size.isqrt(), size.isqrt(), false),
            [height, width] => (1, height, width, false),
            [channels @ (1 | 3 | 4), height, width] => (channels, height, width, false),
            [height, width, channels @ (1 | 3 | 4)] => (channels, height, width, true),
            _ => return None,
        };
        let side = |size: u64| (1..=16384).contains(&size).then_some(size as usize);
        Some(Self {
            channels: channels as usize,
            height: side(height)?,
            width: side(width)?,
            is_channels_last,
        })
    }

    pub fn size(self) -> usize {
        self.channels * self.height * self.width
    }

    /// The width, height and interleaved pixels of a nearly square grid of all images in `values`.
    pub fn grid(self, values: &[f64], range: Option<[f64; 2]>) -> (u32, u32, Vec<u8>) {
        let finite = || values.iter().copied().filter(|value| value.is_finite());
        let [black, white] = range.unwrap_or_else(|| {
            [finite().fold(f64::MAX, f64::min), finite().fold(f64::MIN, f64::max)]
        });
        let count = values.len() / self.size();
        let columns = (count as f64).sqrt().ceil() as usize;
        let width = columns * (self.width + GAP) - GAP;
        let height = count.div_ceil(columns) * (self.height + GAP) - GAP;
        let mut pixels = vec![255; width * height * self.channels];
        let area = self.height * self.width;
        for (number, image) in values.chunks_exact(self.size()).enumerate() {
            let left = number % columns * (self.width + GAP);
            let top = number / columns * (self.height + GAP);
            for (index, value) in image.iter().enumerate() {
                let (pixel, channel) = match self.is_channels_last {
                    true => (index / self.channels, index % self.channels),
                    false => (index % area, index / area),
                };
                let offset = (top + pixel / self.width) * width + left + pixel % self.width;
                pixels[offset * self.channels + channel] =
                    ((value - black) / (white - black) * 255.0).round() as u8;
            }
        }
        (width as u32, height as u32, pixels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_first_and_last_give_the_same_pixels() {
        let grid = |shape: &[u64], values: [u8; 12]| {
            Layout::of(shape).unwrap().grid(&values.map(f64::from), Some([0.0, 255.0]))
        };
        let interleaved = [1, 5, 9, 2, 6, 10, 3, 7, 11, 4, 8, 12];
        let planar = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];
        assert_eq!(grid(&[3, 2, 2], planar), (2, 2, interleaved.to_vec()));
        assert_eq!(grid(&[2, 2, 3], interleaved), (2, 2, interleaved.to_vec()));
    }

    #[test]
    fn values_span_black_to_white() {
        let grid = Layout::of(&[1]).unwrap().grid(&[-1.0, 0.0, f64::NAN, 3.0], None);
        assert_eq!(grid, (3, 3, vec![0, 255, 64, 255, 255, 255, 0, 255, 255]));
        assert_eq!(Layout::of(&[8]), None);
    }
}
