//! Image files as upright RGB pixels.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::jpeg::JpegDecoder;
use image::codecs::png::PngDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb};

use crate::guard;

/// The most pixels that an image may have at any stage, which is Pillow's limit too.
pub const MAX_PIXELS: u64 = 178_956_970;

/// The formats that are read, for messages.
pub const FORMATS: &str = "JPEG, PNG, WebP, BMP, TIFF, PPM or PGM";

/// An RGB image with levels of type `L`.
pub type Image<L> = ImageBuffer<Rgb<L>, Vec<L>>;

/// A decoded image, at the depth of its file.
pub enum Decoded {
    Eight(Image<u8>),
    Sixteen(Image<u16>),
}

impl Decoded {
    /// The height and width.
    pub fn size(&self) -> [u32; 2] {
        match self {
            Self::Eight(image) => [image.height(), image.width()],
            Self::Sixteen(image) => [image.height(), image.width()],
        }
    }
}

/// The height and width that [`decode`] would give. It finds truncation, for which JPEG and PNG
/// files need not be decoded.
pub fn size(file: &[u8]) -> Result<[u32; 2]> {
    if !matches!(file, [0xff, 0xd8, ..] | [0x89, b'P', b'N', b'G', ..]) {
        return Ok(decode(file)?.size());
    }
    guard::without_panic(|| {
        let (decoder, orientation) = read_header(file)?;
        let (width, height) = decoder.dimensions();
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if turned { [width, height] } else { [height, width] })
    })
}

/// The pixels, as Pillow's `exif_transpose` and `convert("RGB")` give them, except that 16 bits
/// stay 16 bits.
pub fn decode(file: &[u8]) -> Result<Decoded> {
    guard::without_panic(|| {
        let (decoder, orientation) = read_header(file)?;
        let mut image =
            DynamicImage::from_decoder(decoder).context("the image is damaged or truncated")?;
        image.apply_orientation(orientation);
        match image.color().bytes_per_pixel() / image.color().channel_count() {
            1 => Ok(Decoded::Eight(image.into_rgb8())),
            2 => Ok(Decoded::Sixteen(image.into_rgb16())),
            _ => bail!("its pixels are floats, which have no fixed range; save them as a tensor"),
        }
    })
}

/// Reads the header. The content says what the format is, since extensions are often wrong.
fn read_header(file: &[u8]) -> Result<(Box<dyn ImageDecoder + '_>, Orientation)> {
    const DAMAGED: &str = "the image's header is damaged or truncated";
    // `pixels_per_byte` is the best compression possible: one bit for each JPEG block of 64 pixels,
    // or in a PNG one bit for each pixel, deflated at the best ratio.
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
        _ => {
            use ImageFormat::{Bmp, Pnm, Tiff, WebP};
            let Ok(format @ (Bmp | Pnm | Tiff | WebP)) = image::guess_format(file) else {
                bail!("this is no {FORMATS} image");
            };
            let decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder();
            let decoder = decoder.context("the image is damaged, or of a kind not supported")?;
            // The WebP decoder does not report a truncated file.
            let claimed =
                file.get(4..8).and_then(|size| size.try_into().ok()).map(u32::from_le_bytes);
            let is_whole =
                format != WebP || claimed.is_some_and(|size| size as usize + 8 <= file.len());
            (Box::new(decoder), MAX_PIXELS, is_whole)
        }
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
