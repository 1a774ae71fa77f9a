//! Finds the images below a folder, in an order that no file system changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::decode::FORMATS;
use crate::spelling::canonical;

const EXTENSIONS: [&str; 11] =
    ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "ppm", "pgm"];
/// Release 0.1 read only this many of them, JPEG and PNG.
const EXTENSIONS_OF_0_1: usize = 5;
/// Images that a user would expect to count, unlike stray files.
const OTHER_IMAGES: [&str; 12] =
    ["avif", "dcm", "dng", "exr", "gif", "heic", "heif", "jp2", "jxl", "pbm", "svg", "tga"];

/// The images of a dataset, by class and then by path.
#[derive(Default)]
pub struct Listing {
    /// The names of the folders that hold images, sorted.
    pub classes: Vec<String>,
    /// Each image's path, and the position of its class; none where the folder has no classes.
    pub files: Vec<(PathBuf, Option<usize>)>,
    /// A hash of each file's path, size and change time, which detects edits without reading it.
    pub stamp: Sha256,
    /// The extensions of the files that are read.
    extensions: &'static [&'static str],
    other_formats: Vec<PathBuf>,
    /// The folders being walked, by device and inode, since links can make a loop.
    ancestors: Vec<(u64, u64)>,
}

impl Listing {
    /// Lists `root`. Images that lie in it directly count only if it has no classes.
    pub fn of(root: &Path, only_jpeg_and_png: bool) -> Result<Self> {
        ensure!(!root.is_file(), "this is a file; name a folder with a folder for each class");
        let extensions =
            if only_jpeg_and_png { &EXTENSIONS[..EXTENSIONS_OF_0_1] } else { &EXTENSIONS };
        let [mut listing, mut loose] = [(); 2].map(|()| Self { extensions, ..Self::default() });
        let metadata = fs::metadata(root)?;
        listing.ancestors.push((metadata.dev(), metadata.ino()));
        let (mut empty, mut unreadable) = (Vec::new(), None);
        for path in children(root)? {
            if !path.is_dir() {
                loose.visit(&path, None)?;
                continue;
            }
            let (before, others) = (listing.files.len(), listing.other_formats.len());
            listing.visit(&path, Some(listing.classes.len()))?;
            if listing.files.len() > before {
                listing
                    .classes
                    .push(canonical(&path.file_name().unwrap_or_default().to_string_lossy()));
            } else if let Some(other) =
                listing.other_formats.get(others).filter(|_| !only_jpeg_and_png)
            {
                unreadable.get_or_insert((path, other.clone()));
            } else {
                empty.push(path);
            }
        }
        // Leaving out a class would change the numbers of those after it.
        if let Some((class, file)) =
            unreadable.filter(|_| !listing.files.is_empty() || loose.files.is_empty())
        {
            bail!(
                "{} has only images in formats that cannot be read, such as {}; convert them to \
                 {FORMATS}, or move the folder away",
                class.display(),
                file.display()
            );
        }
        if let Some(first) = empty.first().filter(|_| !listing.files.is_empty()) {
            let (count, first) = (empty.len(), first.display());
            tracing::warn!("{count} folders hold no images and count as no class, such as {first}");
        }
        let others: Vec<_> = listing.other_formats.iter().chain(&loose.other_formats).collect();
        if let Some(first) = others.first() {
            let (count, first) = (others.len(), first.display());
            tracing::warn!("left out {count} images in formats that are not read, such as {first}");
        }
        if listing.files.is_empty() {
            listing = loose;
        } else if let Some((first, _)) = loose.files.first() {
            let (count, first) = (loose.files.len(), first.display());
            tracing::warn!(
                "left out {count} images that are in no class's folder, such as {first}"
            );
        }
        ensure!(!listing.files.is_empty(), "it has no {FORMATS} files; expected CLASS/NAME.jpg");
        Ok(listing)
    }

    fn visit(&mut self, path: &Path, class: Option<usize>) -> Result<()> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_image = self.extensions.contains(&&*extension);
        let metadata = match fs::metadata(path) {
            Err(_) if !is_image => return Ok(()),
            found => found.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_dir() && !self.ancestors.contains(&identity) {
            self.ancestors.push(identity);
            children(path)?.iter().try_for_each(|child| self.visit(child, class))?;
            self.ancestors.pop();
        } else if metadata.is_file() && is_image {
            let state = (path, metadata.len(), metadata.ctime(), metadata.ctime_nsec());
            self.stamp.update(format!("{state:?}"));
            self.files.push((path.to_owned(), class));
        } else if OTHER_IMAGES.contains(&&*extension) || EXTENSIONS.contains(&&*extension) {
            self.other_formats.push(path.to_owned());
        }
        Ok(())
    }
}

/// What a folder holds, sorted, without what operating systems and notebooks leave behind.
fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = || format!("cannot list {}", folder.display());
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).with_context(unreadable)? {
        let entry = entry.with_context(unreadable)?;
        let name = entry.file_name();
        if !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX" && name != "@eaDir" {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}
