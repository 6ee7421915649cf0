//! Builds `model/` for WebAssembly, and serves it with `page/` to this machine.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use tiny_http::{Header, Response, Server};
use wasm_bindgen_cli_support::Bindgen;

const HERE: &str = env!("CARGO_MANIFEST_DIR");
const TARGET: &str = "wasm32-unknown-unknown";

fn main() -> Result<()> {
    let port: u16 =
        env::args().nth(1).map_or(Ok(8080), |text| text.parse()).context("the one argument is a port, or 0 for any")?;
    let server = Server::http(("127.0.0.1", port)).map_err(|error| anyhow!("cannot listen on port {port}: {error}"))?;
    let site = build()?;
    println!("The page is in {}, and at http://{}", site.display(), server.server_addr());
    for request in server.incoming_requests() {
        // A browser that has gone away is no reason to stop.
        let _ = match respond(&site, request.url()) {
            Some(file) => request.respond(file),
            None => request.respond(Response::empty(404)),
        };
    }
    Ok(())
}

/// Gives a folder that any web server could serve.
fn build() -> Result<PathBuf> {
    let built =
        std::path::absolute(env::var_os("CARGO_TARGET_DIR").map_or(Path::new(HERE).join("target"), PathBuf::from))?;
    let status = Command::new(env!("CARGO"))
        .args(["build", "--release", "--package", "tilewright-web-model", "--target", TARGET, "--target-dir"])
        .arg(&built)
        .current_dir(HERE)
        .env("RUSTFLAGS", "-C target-feature=+simd128")
        .status()?;
    ensure!(status.success(), "the model did not build. If `core` is missing, run `rustup target add {TARGET}`");

    let site = built.join("site");
    let module = built.join(TARGET).join("release/digits.wasm");
    Bindgen::new()
        .input_path(module)
        .web(true)?
        .omit_default_module_path(false)
        .remove_name_section(true)
        .generate(&site)?;
    for file in Path::new(HERE).join("page").read_dir()? {
        let file = file?;
        fs::copy(file.path(), site.join(file.file_name()))?;
    }
    Ok(site)
}

/// Only a URL's last name counts, so nothing outside the folder can be read.
fn respond(site: &Path, url: &str) -> Option<Response<fs::File>> {
    let path = site.join(Path::new(url.split('?').next()?).file_name().unwrap_or("index.html".as_ref()));
    let content_type = match path.extension()?.to_str()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css",
        "js" => "text/javascript",
        "wasm" => "application/wasm",
        _ => return None,
    };
    Some(
        Response::from_file(fs::File::open(path).ok()?)
            .with_header(Header::from_bytes("Content-Type", content_type).ok()?),
    )
}
