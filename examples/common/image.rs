//! Picture files, as rows of RGB.

// Most examples only read or only write.
#![allow(dead_code)]

use std::{error::Error, io::Cursor, path::Path};

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::{colorspace::ColorSpace, options::DecoderOptions};

/// The height, the width and the pixels of a JPEG or PNG file.
pub fn read(path: &Path) -> Result<([usize; 2], Vec<u8>), Box<dyn Error>> {
    let ([height, width], pixels) = decode(&std::fs::read(path)?)?;
    if pixels.is_empty() || pixels.len() != height * width * 3 {
        return Err("it has no RGB pixels".into());
    }
    Ok(([height, width], pixels))
}

/// Writes a PNG file.
pub fn write(path: &Path, [height, width]: [usize; 2], pixels: &[u8]) -> Result<(), Box<dyn Error>> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width.try_into()?, height.try_into()?);
    encoder.set_color(png::ColorType::Rgb);
    encoder.write_header()?.write_image_data(pixels)?;
    Ok(tilewright::replace_file(path, |writer| Ok(writer.write_all(&bytes)?))?)
}

fn decode(bytes: &[u8]) -> Result<([usize; 2], Vec<u8>), Box<dyn Error>> {
    if bytes.starts_with(b"\xFF\xD8") {
        let mut decoder = JpegDecoder::new_with_options(
            Cursor::new(bytes),
            DecoderOptions::default().jpeg_set_out_colorspace(ColorSpace::RGB),
        );
        let pixels = decoder.decode()?;
        let (width, height) = decoder.dimensions().ok_or("it has no size")?;
        return Ok(([height, width], pixels));
    }
    if !bytes.starts_with(b"\x89PNG") {
        return Err("it is neither JPEG nor PNG".into());
    }
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    let mut reader = decoder.read_info()?;
    let mut pixels = vec![0; reader.output_buffer_size().filter(|&bytes| bytes < 1 << 30).ok_or("it is too big")?];
    let info = reader.next_frame(&mut pixels)?;
    let rgb = |pixel: &[u8]| if pixel.len() < 3 { [pixel[0]; 3] } else { [pixel[0], pixel[1], pixel[2]] };
    Ok(([info.height as usize, info.width as usize], pixels.chunks(info.color_type.samples()).flat_map(rgb).collect()))
}
