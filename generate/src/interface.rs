//! What the programs take and give, under names that Rust accepts.

use tilewright_compiler::{InputState, Type, Value};
use tilewright_runtime::{Result, fail};
use tilewright_session::Compiled;

use crate::print::names::Scope;

/// The methods that every model has, so that no program may take their names.
const METHODS: [&str; 5] = ["new", "with_options", "variables", "read", "write"];
/// The local names in a program's method.
const LOCALS: [&str; 2] = ["standalone", "embedded"];

pub struct Interface {
    /// In the graph's order.
    pub programs: Vec<Program>,
}

pub struct Program {
    pub name: String,
    pub method: String,
    /// The struct that it gives, if it has several outputs.
    pub output_type: String,
    /// Tensors without elements are left out.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

pub struct Port {
    pub name: String,
    /// As a parameter or a field.
    pub identifier: String,
    pub value: Value,
    pub ty: Type,
}

impl Interface {
    /// It fails if a program needs more of its caller than data.
    pub fn of(compiled: &Compiled) -> Result<Self> {
        let graph = compiled.graph();
        let mut methods = Scope::reserving(&METHODS);
        let mut types = Scope::reserving(&[]);
        let mut programs = Vec::new();
        for (index, (name, _)) in graph.programs().iter().enumerate() {
            if let Some(call) = compiled.host_calls(index).next() {
                fail!(Graph, "`{name}` calls the host function `{}`, which a generated crate cannot do", call.name);
            }
            let checks = &compiled.program_info(index).stale_input_checks;
            if checks.iter().any(|(_, next)| next.contains(&InputState::Misused)) {
                fail!(
                    Graph,
                    "`{name}` takes the gradient of another program's forward step, but a generated crate needs both in one"
                );
            }
            let ports = |ports: Vec<tilewright_session::Port>| {
                let mut scope = Scope::reserving(&LOCALS);
                let ports = ports.into_iter().filter(|port| graph.ty(port.value).elements() > 0);
                Vec::from_iter(ports.map(|tilewright_session::Port { name, value }| Port {
                    identifier: scope.value(&name),
                    name,
                    value,
                    ty: graph.ty(value).clone(),
                }))
            };
            let signature = compiled.signature(index);
            programs.push(Program {
                name: name.clone(),
                method: methods.value(name),
                output_type: types.ty(&format!("{name} outputs")),
                inputs: ports(signature.inputs),
                outputs: ports(signature.outputs),
            });
        }
        if programs.is_empty() {
            fail!(Graph, "the graph has no program");
        }
        Ok(Self { programs })
    }
}
