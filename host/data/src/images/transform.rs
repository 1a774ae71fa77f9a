//! torchvision's transforms, with its arithmetic for sizes and positions.

use anyhow::{Result, ensure};
use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8x3, U16x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::{Pixel, Primitive, Rgb};
use roundpen_core::random::Random;

use super::decode::{Decoded, Image, MAX_PIXELS};
use crate::config::{ImageSize, ImagesConfig, Interpolation, Probability};

/// Height and width.
type Size = [u32; 2];

/// A rectangle of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct CropBox {
    top: u32,
    left: u32,
    size: Size,
}

/// The value of one channel of a pixel: 8 or 16 bits.
trait Level: Primitive + Into<usize> + bytemuck::Pod {
    /// Three of them, as the resizer calls it.
    type Pixel: PixelTrait;
}

impl Level for u8 {
    type Pixel = U8x3;
}

impl Level for u16 {
    type Pixel = U16x3;
}

/// For each channel, the bytes of the `float32` that each level becomes.
type Levels = [Vec<[u8; 4]>; 3];

/// All that is done to a decoded image.
pub struct Transform {
    config: ImagesConfig,
    levels_of_8_bits: Levels,
    levels_of_16_bits: Levels,
}

impl Transform {
    /// The transforms that `config` names.
    pub fn new(config: ImagesConfig) -> Self {
        let levels = |white: u16| {
            std::array::from_fn(|channel| {
                let of_channel = |values: &[f64]| values[channel % values.len()] as f32;
                let normalize = config.normalize.as_ref();
                let (mean, std) =
                    normalize.map_or((0.0, 1.0), |n| (of_channel(&n.mean), of_channel(&n.std)));
                let value = |level| (f32::from(level) / f32::from(white) - mean) / std;
                (0..=white).map(|level| value(level).to_le_bytes()).collect()
            })
        };
        Self { levels_of_8_bits: levels(255), levels_of_16_bits: levels(65535), config }
    }

    /// The size that an image of `size` ends with.
    pub fn output_size(&self, size: Size) -> Result<Size> {
        let resized = self.resized(size)?;
        let crop = self.config.random_resized_crop.or(self.config.center_crop);
        Ok(crop.map_or(resized, ImageSize::height_and_width))
    }

    fn resized(&self, size: Size) -> Result<Size> {
        let side = match self.config.resize {
            None => return Ok(size),
            Some(ImageSize::Exact(exact)) => return Ok(exact),
            Some(ImageSize::Side(side)) => u64::from(side),
        };
        let shorter = u64::from(size[0].min(size[1]));
        let [height, width] = size.map(|length| side * u64::from(length) / shorter);
        ensure!(
            height * width <= MAX_PIXELS,
            "resized, it would have {width} x {height} pixels; the limit is {MAX_PIXELS} in all"
        );
        Ok([height as u32, width as u32])
    }

    /// Transforms `image` into `out`: three planes of `float32`, of the size `expected`.
    pub fn apply(
        &self,
        image: Decoded,
        random: &mut Random,
        expected: Size,
        out: &mut [u8],
    ) -> Result<()> {
        match image {
            Decoded::Eight(image) => {
                self.apply_to(image, &self.levels_of_8_bits, random, expected, out)
            }
            Decoded::Sixteen(image) => {
                self.apply_to(image, &self.levels_of_16_bits, random, expected, out)
            }
        }
    }

    fn apply_to<L: Level>(
        &self,
        mut image: Image<L>,
        levels: &Levels,
        random: &mut Random,
        expected: Size,
        out: &mut [u8],
    ) -> Result<()>
    where
        Rgb<L>: Pixel<Subpixel = L>,
    {
        let config = &self.config;
        let whole = CropBox { top: 0, left: 0, size: image_size(&image) };
        let resized = self.resized(whole.size)?;
        if resized != whole.size {
            image = self.resample(&image, whole, resized)?;
        }
        if let Some(size) = config.center_crop {
            image = center_crop(&image, size.height_and_width());
        }
        if let Some(size) = config.random_resized_crop {
            let scale = config.scale.unwrap_or([0.08, 1.0]);
            let ratio = config.ratio.unwrap_or([3.0 / 4.0, 4.0 / 3.0]);
            let crop = random_crop_box(image_size(&image), scale, ratio, random);
            image = self.resample(&image, crop, size.height_and_width())?;
        }
        ensure!(image_size(&image) == expected, "the image changed its size during the run");
        let mut happens =
            |chance: Option<Probability>| chance.is_some_and(|p| random.uniform() < p.0);
        let flips = [config.random_horizontal_flip, config.random_vertical_flip].map(&mut happens);
        write_planes(&image, levels, flips, out);
        Ok(())
    }

    fn resample<L: Level>(
        &self,
        image: &Image<L>,
        crop: CropBox,
        [height, width]: Size,
    ) -> Result<Image<L>>
    where
        Rgb<L>: Pixel<Subpixel = L>,
    {
        let filter = match self.config.interpolation.unwrap_or_default() {
            Interpolation::Bilinear => FilterType::Bilinear,
            Interpolation::Bicubic => FilterType::CatmullRom,
            Interpolation::Lanczos => FilterType::Lanczos3,
        };
        // Sharper filters overshoot and are clipped between the two passes, so their order shows.
        // The library does the columns first; Pillow, for most shapes, the rows.
        if filter != FilterType::Bilinear && crop.size[0] != height && crop.size[1] != width {
            let size = [crop.size[0], width];
            let half_way = self.resample(image, crop, size)?;
            return self.resample(&half_way, CropBox { top: 0, left: 0, size }, [height, width]);
        }
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let CropBox { top, left, size } = crop;
        let source = TypedImageRef::<L::Pixel>::from_buffer(
            image.width(),
            image.height(),
            bytemuck::cast_slice(image),
        )?;
        let source = TypedCroppedImage::from_ref(&source, left, top, size[1], size[0])?;
        let mut out = Image::<L>::new(width, height);
        let mut view = TypedImage::from_buffer(width, height, bytemuck::cast_slice_mut(&mut out))?;
        Resizer::new().resize_typed(&source, &mut view, &options)?;
        Ok(out)
    }
}

fn write_planes<L: Level>(
    image: &Image<L>,
    levels: &Levels,
    [mirrored, upside_down]: [bool; 2],
    out: &mut [u8],
) where
    Rgb<L>: Pixel<Subpixel = L>,
{
    let [height, width] = image_size(image).map(|side| side as usize);
    let pixels = image.as_chunks::<3>().0;
    let planes = out.as_chunks_mut::<4>().0.chunks_exact_mut(height * width);
    for (channel, (plane, levels)) in planes.zip(levels).enumerate() {
        for (y, out) in plane.chunks_exact_mut(width).enumerate() {
            let y = if upside_down { height - 1 - y } else { y };
            for (out, pixel) in out.iter_mut().zip(&pixels[y * width..]) {
                *out = levels[pixel[channel].into()];
            }
            if mirrored {
                out.reverse();
            }
        }
    }
}

fn image_size<L: Level>(image: &Image<L>) -> Size
where
    Rgb<L>: Pixel<Subpixel = L>,
{
    [image.height(), image.width()]
}

/// The middle of `image`, on black where it is too small.
fn center_crop<L: Level>(image: &Image<L>, size: Size) -> Image<L>
where
    Rgb<L>: Pixel<Subpixel = L>,
{
    let [top, left] = [0, 1].map(|axis| {
        let spare = f64::from(image_size(image)[axis]) - f64::from(size[axis]);
        if spare < 0.0 {
            (spare / 2.0).trunc() as i64
        } else {
            (spare / 2.0).round_ties_even() as i64
        }
    });
    let mut out = Image::<L>::new(size[1], size[0]);
    let (from, to) = (3 * left.max(0) as usize, 3 * (-left).max(0) as usize);
    let length = 3 * image.width().min(size[1]) as usize;
    let rows = image.chunks_exact(3 * image.width() as usize).skip(top.max(0) as usize);
    let out_rows = out.chunks_exact_mut(3 * size[1] as usize).skip((-top).max(0) as usize);
    for (row, out) in rows.zip(out_rows) {
        out[to..to + length].copy_from_slice(&row[from..from + length]);
    }
    out
}

/// A crop with a random share of the area and a random shape. After ten that do not fit, the
/// middle, in the allowed shape nearest to the image's.
fn random_crop_box(size: Size, scale: [f64; 2], ratio: [f64; 2], random: &mut Random) -> CropBox {
    let [height, width] = size.map(f64::from);
    for _ in 0..10 {
        let mut between = |[least, most]: [f64; 2]| least + (most - least) * random.uniform();
        let area = height * width * between(scale);
        let shape = between(ratio.map(f64::ln)).exp();
        let crop = [area / shape, area * shape].map(|square| square.sqrt().round() as u32);
        if (0..2).all(|axis| (1..=size[axis]).contains(&crop[axis])) {
            let [top, left] =
                [0, 1].map(|axis| random.below((size[axis] - crop[axis] + 1) as usize) as u32);
            return CropBox { top, left, size: crop };
        }
    }
    let shape = (width / height).clamp(ratio[0], ratio[1]);
    let crop = [height.min(width / shape), width.min(height * shape)];
    let crop = crop.map(|side| (side.round() as u32).max(1));
    CropBox { top: (size[0] - crop[0]) / 2, left: (size[1] - crop[1]) / 2, size: crop }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_windows_keep_their_bounds_and_cover_them() {
        let mut random = Random::new("test", &[]);
        let mut areas = Vec::new();
        for _ in 0..2000 {
            let crop = random_crop_box([300, 400], [0.2, 0.6], [0.75, 4.0 / 3.0], &mut random);
            let [height, width] = crop.size;
            assert!(crop.top + height <= 300 && crop.left + width <= 400);
            assert!((0.74..1.35).contains(&(f64::from(width) / f64::from(height))));
            areas.push(f64::from(height * width) / 120_000.0);
        }
        areas.sort_by(f64::total_cmp);
        for (found, expected) in [(areas[0], 0.2), (areas[1000], 0.4), (areas[1999], 0.6)] {
            assert!((found - expected).abs() < 0.02, "{found}");
        }
    }

    #[test]
    fn a_strip_gets_its_middle() {
        let crop = random_crop_box([3, 900], [0.9, 1.0], [1.0, 2.0], &mut Random::new("test", &[]));
        assert_eq!(crop, CropBox { top: 0, left: 447, size: [3, 6] });
    }
}
