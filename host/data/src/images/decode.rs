//! JPEG and PNG files as upright RGB pixels.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::jpeg::JpegDecoder;
use image::codecs::png::PngDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, Limits, RgbImage};

use crate::guard;

/// The most pixels that an image may have at any stage, which is Pillow's limit too.
pub const MAX_PIXELS: u64 = 178_956_970;

/// The height and width that [`decode`] would give. It finds truncation, but decodes no pixels.
pub fn size(file: &[u8]) -> Result<[u32; 2]> {
    guard::without_panic(|| {
        let (decoder, orientation) = start(file)?;
        let (width, height) = decoder.dimensions();
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if turned { [width, height] } else { [height, width] })
    })
}

/// The pixels, as Pillow's `exif_transpose` and `convert("RGB")` give them.
pub fn decode(file: &[u8]) -> Result<RgbImage> {
    guard::without_panic(|| {
        let (decoder, orientation) = start(file)?;
        let mut image = DynamicImage::from_decoder(decoder).context("the image is damaged")?;
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    })
}

/// Reads the header. The content says what the format is, since extensions are often wrong.
fn start(file: &[u8]) -> Result<(Box<dyn ImageDecoder + '_>, Orientation)> {
    const DAMAGED: &str = "the image's header is damaged or truncated";
    // The densest files: a bit for each JPEG block, and a bit a pixel at deflate's best ratio.
    let (mut decoder, pixels_per_byte, is_whole): (Box<dyn ImageDecoder>, u64, bool) = match file {
        [0xff, 0xd8, ..] => {
            let decoder = JpegDecoder::new(Cursor::new(file)).context(DAMAGED)?;
            (Box::new(decoder), 8 * 64, jpeg_is_whole(file))
        }
        [0x89, b'P', b'N', b'G', ..] => {
            let decoder = PngDecoder::with_limits(Cursor::new(file), Limits::default());
            let is_whole = file.windows(4).rev().any(|kind| kind == b"IEND");
            (Box::new(decoder.context(DAMAGED)?), 8 * 1032, is_whole)
        }
        [] => bail!("the file is empty"),
        _ => bail!("this is no JPEG or PNG image"),
    };
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    let claim = format!("the image claims {width} x {height} pixels");
    ensure!((1..=MAX_PIXELS).contains(&pixels), "{claim}; the limit is {MAX_PIXELS} in all");
    // The JPEG decoder would paint what is missing grey, and say nothing.
    ensure!(is_whole, "the image is truncated");
    let bytes = file.len() as u64;
    ensure!(pixels / pixels_per_byte <= bytes, "{claim}, which its {bytes} bytes cannot hold");
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// Whether an end marker follows the first scan. One in a thumbnail, further up, does not count.
fn jpeg_is_whole(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    loop {
        let skipped = match *rest {
            [0xff, 0xda, ..] => return rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9]),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        let Some(after) = rest.get(skipped..) else { return false };
        rest = after;
    }
}
