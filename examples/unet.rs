//! A U-Net learns to tell discs from boxes, pixel by pixel, and then marks them in a picture of any size.

mod common;
#[path = "common/image.rs"]
mod image;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::{DataType, Outcome, random};
use tilewright::Interpolation;
use tilewright::layers::PaddingMode;
use tilewright::losses::CrossEntropy;
use tilewright::prelude::*;

const BATCH: usize = 4;
const SIDE: usize = 128;
/// The colours of the background, of discs and of boxes in a mask.
const PALETTE: [[u8; 3]; 3] = [[20, 20, 30], [240, 150, 40], [60, 170, 240]];

/// Trains on generated pictures, then writes a picture beside its masks and prints the share of pixels that are right.
#[derive(Parser)]
struct Arguments {
    /// A JPEG or PNG file to mark, of at least 8×8 [default: a generated one of 301×203]
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
    /// The PNG file to write
    #[arg(long, value_name = "FILE", default_value = "masks.png")]
    output: PathBuf,
    /// Training steps
    #[arg(long, default_value_t = 600)]
    steps: u64,
    /// The type that the layers compute in
    #[arg(long, value_enum, default_value_t = DataType::Float)]
    data_type: DataType,
    /// Time one training step
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

dim!(Height);
dim!(Width);

#[derive(Module)]
struct Block<const I: usize, const O: usize> {
    conv1: Conv2d<I, O, 3>,
    norm1: BatchNorm<O>,
    conv2: Conv2d<O, O, 3>,
    norm2: BatchNorm<O>,
}

impl<const I: usize, const O: usize> Block<I, O> {
    fn new() -> Self {
        Self {
            conv1: Conv2d::new().padding_mode(PaddingMode::Reflect).without_bias(),
            norm1: BatchNorm::new(),
            conv2: Conv2d::new().padding_mode(PaddingMode::Reflect).without_bias(),
            norm2: BatchNorm::new(),
        }
    }

    fn forward<T: Float, B: Dim, H: Dim, W: Dim>(
        &self,
        x: Tensor![T; B, {I}, H, W],
        mode: Mode,
    ) -> Tensor![T; B, {O}, H, W] {
        let x = self.norm1.forward(self.conv1.forward(x), mode).relu();
        self.norm2.forward(self.conv2.forward(x), mode).relu()
    }
}

#[derive(Module)]
struct UNet {
    down1: Block<3, 16>,
    down2: Block<16, 32>,
    middle: Block<32, 64>,
    up2: Block<96, 32>,
    up1: Block<48, 16>,
    head: Conv2d<16, 3, 1>,
}

#[graph]
fn logits<T: Float, B: Dim, H: Dim, W: Dim>(
    net: &UNet,
    x: Tensor![f32; B, 3, H, W],
    mode: Mode,
) -> Tensor![T; B, 3, H, W] {
    let full = net.down1.forward(x.cast::<T>(), mode);
    let half = net.down2.forward(full.max_pool::<2>(), mode);
    let quarter = net.middle.forward(half.max_pool::<2>(), mode);
    let half = net.up2.forward(quarter.resize_like(half, Interpolation::Linear).concat::<1>(half), mode);
    net.head.forward(net.up1.forward(half.resize_like(full, Interpolation::Linear).concat::<1>(full), mode))
}

#[program]
fn train<T: Float>(
    net: &UNet,
    adam: &Adam,
    scale: Option<&LossScale>,
    x: Tensor![f32; {BATCH}, 3, {SIDE}, {SIDE}],
    classes: Tensor![u8; {BATCH}, {SIDE}, {SIDE}],
) -> Tensor![f32] {
    let loss = CrossEntropy::<1>::new().mean(logits::<T, _, _, _>(net, x, Mode::Train), classes);
    adam.update(scale.map_or_else(|| loss.backward(net), |scale| scale.backward(loss, net)));
    loss
}

#[program]
fn mark<T: Float>(
    net: &UNet,
    height: Height,
    width: Width,
    rgb: Tensor![u8; 1, Height, Width, 3],
) -> Tensor![u32; 1, Height, Width] {
    let x = rgb.permute::<Shape![1, 3, Height, Width]>(&[0, 3, 1, 2]).cast::<f32>() / 255;
    logits::<T, _, _, _>(net, x, Mode::Infer).argmax::<1>()
}

/// Noisy rows of RGB with bright discs and boxes of any colour, and the class of each pixel.
fn scene([height, width]: [usize; 2], state: &mut u64) -> (Vec<u8>, Vec<u8>) {
    let mut below = |limit: usize| random(state) % limit;
    let mut colours = vec![[(); 3].map(|()| below(70)); height * width];
    let mut classes = vec![0; height * width];
    // Each cell of a grid gets one shape.
    const CELL: usize = 32;
    for (top, left) in (0..height).step_by(CELL).flat_map(|top| (0..width).step_by(CELL).map(move |left| (top, left))) {
        let class = 1 + below(2) as u8;
        let radius = 5 + below(7);
        let [y, x] = [top, left].map(|start| start + radius + below(CELL - 2 * radius));
        let colour = [(); 3].map(|()| 60 + below(156));
        for row in y - radius..height.min(y + radius + 1) {
            for column in x - radius..width.min(x + radius + 1) {
                if class == 2 || row.abs_diff(y).pow(2) + column.abs_diff(x).pow(2) <= radius * radius + radius {
                    colours[row * width + column] = colour;
                    classes[row * width + column] = class;
                }
            }
        }
    }
    (colours.into_iter().flatten().map(|level| (level + below(40)) as u8).collect(), classes)
}

/// The planes of a batch of scenes, and their classes.
fn batch(state: &mut u64) -> (Vec<f32>, Vec<u8>) {
    let (mut planes, mut all_classes) = (Vec::new(), Vec::new());
    for _ in 0..BATCH {
        let (rgb, classes) = scene([SIDE; 2], state);
        planes
            .extend((0..3).flat_map(|channel| rgb[channel..].iter().step_by(3)).map(|&level| f32::from(level) / 255.0));
        all_classes.extend(classes);
    }
    (planes, all_classes)
}

fn run<T: Float>(arguments: &Arguments) -> Outcome {
    let graph = Graph::new();
    let (down1, down2, middle, up2, up1) = (Block::new(), Block::new(), Block::new(), Block::new(), Block::new());
    let net = graph.add("", UNet { down1, down2, middle, up2, up1, head: Conv2d::new() });
    let adam = match arguments.bench {
        true => Adam::new(&graph, 1e-5),
        false => Adam::new(&graph, 5e-3).schedule(Schedule::cosine(arguments.steps.max(1), 0.02)),
    };
    let scale = (arguments.data_type == DataType::Half).then(|| LossScale::dynamic(&graph, 1024.0));
    let train = train::<T>(&graph, &net, &adam, scale.as_ref());
    let mark =
        graph.for_any_size((Height(SIDE), Width(SIDE)), |graph, (height, width)| mark::<T>(graph, &net, height, width));
    let mut session = graph.compile_with(&Options::new().profile(arguments.profile))?;

    let mut state = 1;
    let (test, truth) = scene([203, 301], &mut state);
    let ([height, width], shown) = match &arguments.picture {
        Some(path) => image::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        None => ([203, 301], test.clone()),
    };
    // A picture that is too small is refused before the training.
    session.warm(&mark, (Height(height), Width(width)))?;

    let mut timing = None;
    if arguments.bench {
        let (x, classes) = batch(&mut state);
        timing = Some(common::bench(&mut session, |session| session.run(&train, (&x, &classes)))?);
    } else {
        let progress = common::progress(arguments.steps);
        progress.wrap_iter(0..arguments.steps).try_for_each(|_| session.run(&train, batch(&mut state)).map(drop))?;
        progress.finish_and_clear();
    }
    if arguments.profile {
        println!("{}", session.profile()?);
    }
    if let Some(line) = timing {
        println!("{line}");
        return Ok(());
    }

    let masks = session.run(&mark.at((Height(height), Width(width))), &shown)?;
    let side_by_side = shown.chunks(3 * width).zip(masks.chunks(width)).flat_map(|(picture, classes)| {
        picture.iter().copied().chain(classes.iter().flat_map(|&class| PALETTE[class as usize]))
    });
    image::write(&arguments.output, [height, 2 * width], &Vec::from_iter(side_by_side))?;
    println!("wrote {}", arguments.output.display());

    let found = session.run(&mark.at((Height(203), Width(301))), &test)?;
    let right = found.iter().zip(&truth).filter(|&(&found, &truth)| found == u32::from(truth)).count();
    println!("test accuracy {:.3}", right as f32 / truth.len() as f32);
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::exit_code(match arguments.data_type {
        DataType::Float => run::<f32>(&arguments),
        DataType::Half => run::<f16>(&arguments),
        DataType::Bfloat16 => run::<bf16>(&arguments),
    })
}
