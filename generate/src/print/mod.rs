//! Prints the source of a model: its typed methods, and a private module with its data and codelets.

mod codelet;
pub mod names;
pub mod package;

use tilewright_compiler::Type;
use tilewright_runtime::{DType, Isa, Target};
use tilewright_standalone::__private::VERSION;

use crate::interface::{Interface, Port, Program};
use crate::plans::{Plan, Plans};

/// The items for a crate's root or for `include!`. The data are in `folder`, beside the source.
pub fn model(interface: &Interface, plans: &Plans, folder: &str) -> String {
    let programs = || interface.programs.iter().enumerate();
    let methods: String =
        programs().map(|(index, program)| format!("\n{}", indented(&method(index, program)))).collect();
    let structs: String =
        interface.programs.iter().filter(|program| program.outputs.len() > 1).map(output_struct).collect();
    include_str!("templates/model.rs.txt")
        .replace("$VERSION", VERSION)
        .replace("$METHODS\n", &methods)
        .replace("$STRUCTS\n", &structs)
        .replace("$EMBEDDED\n", &indented(&embedded(plans, folder)))
}

fn indented(text: &str) -> String {
    text.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("    {line}\n") }).collect()
}

/// The name under which the printed module has it.
fn element_type(dtype: DType) -> String {
    if dtype.is_fp8() { format!("{dtype:?}") } else { dtype.to_string() }
}

/// Nested arrays, with the first axis outermost.
fn tensor_type(ty: &Type) -> String {
    ty.shape.iter().rev().fold(element_type(ty.dtype), |inner, size| format!("[{inner}; {size}]"))
}

/// A single number is passed by value, and any other tensor by a reference with this lifetime.
fn passed_type(ty: &Type, lifetime: &str) -> String {
    if ty.shape.is_empty() { tensor_type(ty) } else { format!("&{lifetime}{}", tensor_type(ty)) }
}

/// A name within a doc comment.
fn quoted(name: &str) -> String {
    format!("`{}`", name.escape_debug().to_string().replace('`', "'"))
}

fn method(index: usize, Program { name, method, output_type, inputs, outputs }: &Program) -> String {
    let parameter = |port: &Port| format!(", {}: {}", port.identifier, passed_type(&port.ty, ""));
    let argument = |port: &Port| {
        format!("standalone::bytes({}{})", if port.ty.shape.is_empty() { "&" } else { "" }, port.identifier)
    };
    let output = |(position, port): (usize, &Port)| {
        let copies = if port.ty.shape.is_empty() { ".copied()" } else { "" };
        format!("self.0.output({index}, {position}, {:?}){copies}", port.name)
    };
    let (result_type, result) = match &outputs[..] {
        [] => ("()".into(), "Ok(())".into()),
        [only] => (passed_type(&only.ty, ""), output((0, only))),
        _ => {
            let field = |(position, port): (usize, &Port)| {
                format!("        {}: {}?,\n", port.identifier, output((position, port)))
            };
            let fields: String = outputs.iter().enumerate().map(field).collect();
            let lifetime = if borrows(outputs) { "<'_>" } else { "" };
            (format!("{output_type}{lifetime}"), format!("Ok({output_type} {{\n{fields}    }})"))
        }
    };
    let gives = if let [only] = &outputs[..] { format!(", and gives {}", quoted(&only.name)) } else { String::new() };
    let parameters: String = inputs.iter().map(parameter).collect();
    let arguments = Vec::from_iter(inputs.iter().map(argument)).join(", ");
    format!(
        "/// Runs the program {}{gives}.\n\
         pub fn {method}(&mut self{parameters}) -> Result<{result_type}> {{\n    self.0.run({index}, &[{arguments}])?;\n    {result}\n}}\n",
        quoted(name)
    )
}

fn borrows(outputs: &[Port]) -> bool {
    outputs.iter().any(|port| !port.ty.shape.is_empty())
}

fn output_struct(Program { method, output_type, outputs, .. }: &Program) -> String {
    let field = |port: &Port| {
        format!("    /// {}.\n    pub {}: {},\n", quoted(&port.name), port.identifier, passed_type(&port.ty, "'a "))
    };
    let fields: String = outputs.iter().map(field).collect();
    let lifetime = if borrows(outputs) { "<'a>" } else { "" };
    format!(
        "/// What [`Model::{method}`] gives.\n#[derive(Clone, Copy, Debug)]\npub struct {output_type}{lifetime} {{\n{fields}}}\n\n"
    )
}

fn embedded(Plans { plans, codelets, needs, .. }: &Plans, folder: &str) -> String {
    let included = |name: &str| format!("include_bytes!({:?})", format!("{folder}/{name}"));
    let plan = |plan: &Plan| {
        let Target { isa, bf16_pairs, full_rate_bf16, bytes } = plan.target;
        let condition = match isa {
            Isa::Avx512 | Isa::Avx2 => "        #[cfg(target_arch = \"x86_64\")]\n",
            Isa::Neon => "        #[cfg(target_arch = \"aarch64\")]\n",
            Isa::Simd128 => "        #[cfg(target_family = \"wasm\")]\n",
            _ => "",
        };
        format!(
            "{condition}        (\n            \
             Target {{ isa: Isa::{isa:?}, bf16_pairs: {bf16_pairs}, full_rate_bf16: {full_rate_bf16}, bytes: ByteProduct::{bytes:?} }},\n            \
             {},\n        ),\n",
            included(&plan.file_name())
        )
    };
    let lines = |items: Vec<String>| items.into_iter().map(|item| format!("        {item},\n")).collect::<String>();
    let functions: String =
        codelets.iter().enumerate().map(|(index, body)| format!("\n{}", codelet::function(index, body))).collect();
    format!(
        "static LOADED: Loaded = Loaded::new();\n\
         static WEIGHTS: &Aligned<[u8]> = &Aligned(*{weights});\n\n\
         pub static MODEL: Embedded = Embedded {{\n    version: {VERSION:?},\n    plans: &[\n{plans}    ],\n    weights: WEIGHTS,\n    \
         kernels: &[\n{kernels}    ],\n    families: &[\n{families}    ],\n    codelets: &[\n{codelets}    ],\n    loaded: &LOADED,\n}};\n{functions}",
        weights = included(Plans::WEIGHTS_FILE),
        plans = plans.iter().map(plan).collect::<String>(),
        kernels = lines(needs.kernels.iter().map(|name| format!("readers::{name}")).collect()),
        families = lines(needs.families.iter().map(|name| format!("&families::{name}")).collect()),
        codelets = lines((0..codelets.len()).map(codelet::name).collect()),
    )
}
