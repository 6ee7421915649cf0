//! Reads MNIST's IDX files.

use std::{fs, io::Read, path::Path};

pub const PIXELS: usize = 28 * 28;
const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];
/// The mean and the standard deviation of the training set's pixels.
const PIXEL_STATISTICS: (f32, f32) = (33.3, 78.6);

pub struct Digits {
    pixels: Vec<u8>,
    pub labels: Vec<u8>,
}

impl Digits {
    /// Reads the images and the labels whose file names start with `set`.
    pub fn read(folder: &Path, set: &str) -> Result<Self, String> {
        let pixels = read(folder, &format!("{set}-images-idx3-ubyte"), &[28, 28])?;
        let labels = read(folder, &format!("{set}-labels-idx1-ubyte"), &[])?;
        let images = pixels.len() / PIXELS;
        let place = folder.display();
        if images != labels.len() || images == 0 {
            return Err(format!("the `{set}` files in {place} hold {images} images and {} labels", labels.len()));
        }
        match labels.iter().position(|&label| label > 9) {
            Some(row) => {
                Err(format!("label {row} of the `{set}` set in {place} is {}, which is no digit", labels[row]))
            }
            None => Ok(Self { pixels, labels }),
        }
    }

    /// The normalised pixels and the labels of `rows`, which repeat if they are fewer than `size`.
    pub fn batch(&self, rows: &[usize], size: usize) -> (Vec<f32>, Vec<u8>) {
        let rows = rows.iter().cycle().take(size);
        let (mean, deviation) = PIXEL_STATISTICS;
        let pixels = rows.clone().flat_map(|row| &self.pixels[row * PIXELS..][..PIXELS]);
        (
            pixels.map(|&pixel| (f32::from(pixel) - mean) / deviation).collect(),
            rows.map(|&row| self.labels[row]).collect(),
        )
    }
}

/// The bytes of a file whose items have the shape `item`.
fn read(folder: &Path, name: &str, item: &[usize]) -> Result<Vec<u8>, String> {
    let names = [name.to_string(), format!("{name}.gz"), name.replace("-idx", ".idx")];
    let Some(path) = names.iter().map(|name| folder.join(name)).find(|path| path.is_file()) else {
        return Err(format!("{} has neither {name} nor {name}.gz", folder.display()));
    };
    let failed = |cause: String| format!("cannot read {}: {cause}", path.display());
    let mut bytes = fs::read(&path).map_err(|error| failed(error.to_string()))?;
    if bytes.starts_with(&GZIP_MAGIC) {
        let packed = std::mem::take(&mut bytes);
        flate2::read::MultiGzDecoder::new(&packed[..])
            .read_to_end(&mut bytes)
            .map_err(|error| failed(error.to_string()))?;
    }
    let rank = item.len() + 1;
    let header =
        bytes.split_at_checked(4 * (rank + 1)).filter(|(header, _)| header.starts_with(&[0, 0, 8, rank as u8]));
    let Some((header, data)) = header else {
        return Err(failed(format!("it is not an IDX file of bytes with {rank} dimensions")));
    };
    let shape: Vec<usize> = header[4..].as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    if shape[1..] != *item {
        return Err(failed(format!("its items are {:?}, not {item:?}", &shape[1..])));
    }
    match shape.iter().product::<usize>() {
        expected if expected == data.len() => Ok(data.to_vec()),
        expected => Err(failed(format!("its shape {shape:?} needs {expected} bytes, but it has {}", data.len()))),
    }
}
