//! Which inputs of a decoder come back as outputs with new rows. The nodes tell that, whatever the names are.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use tilewright_runtime::{DType, Result, fail};

use crate::{Model, Port, Size, proto};

pub struct Ties {
    pub pasts: BTreeMap<String, Port>,
    presents: BTreeSet<String>,
    /// The inputs whose last axis has a column for each past and each new position.
    growing: BTreeSet<String>,
    /// The input that chose the branch of a merged model. It is ignored.
    pub switch: Option<String>,
}

/// For each past that a node may take, the position of that input and of the output that continues it.
fn continued(node: &proto::Node) -> &'static [[usize; 2]] {
    let along_positions = || node.attributes.iter().any(|axis| axis.name == "axis" && matches!(axis.int(), 2 | -2));
    match (proto::is_default(&node.domain), node.domain == proto::MICROSOFT, &*node.op) {
        (true, _, "Concat") if node.inputs.len() == 2 && along_positions() => &[[0, 0]],
        (true, _, "Attention") => &[[4, 1], [5, 2]],
        (_, true, "MultiHeadAttention") => &[[6, 1], [7, 2]],
        (_, true, "GroupQueryAttention") => &[[3, 1], [4, 2]],
        _ => &[],
    }
}

/// Whether the last axis of an input spans the whole sequence. Only its names can tell.
fn grows(port: &Port) -> bool {
    let is_own_mask = port.name().ends_with("attention_mask") && !port.name().starts_with("encoder");
    match port.shape().and_then(<[Size]>::last) {
        Some(Size::Named(dim)) => is_own_mask || dim.contains("past") || dim.contains("total"),
        Some(Size::Fixed(_)) => false,
        _ => is_own_mask,
    }
}

/// A merged model has one branch for the first tokens and one for later ones. The second can start from an empty past.
fn with_past_branch(model: &Model) -> Option<(Model, String)> {
    let is_input = |name: &String| model.graph().inputs.iter().any(|input| input.name == *name);
    let is_switch = |node: &proto::Node| node.op == "If" && node.inputs.first().is_some_and(is_input);
    let position = model.graph().nodes.iter().position(is_switch)?;
    let mut graph = model.graph().clone();
    let switch = graph.nodes.remove(position);
    let branch = switch.attributes.into_iter().find(|branch| branch.name == "then_branch")?.graph?;
    let renamed = branch.outputs.iter().zip(switch.outputs).filter(|(inner, outer)| inner.name != *outer);
    graph.nodes.extend(renamed.map(|(inner, outer)| proto::Node {
        op: "Identity".into(),
        inputs: vec![inner.name.clone()],
        outputs: vec![outer],
        ..proto::Node::default()
    }));
    graph.nodes.extend(branch.nodes);
    graph.initializers.extend(branch.initializers);
    graph.inputs.retain(|input| input.name != switch.inputs[0]);
    Some((model.with_graph(graph), switch.inputs[0].clone()))
}

impl Ties {
    /// Gives the model that has them, too.
    pub fn find(model: &Model) -> Result<(Model, Self)> {
        if let Some(whole) = Self::with_own_types(model) {
            return Ok(whole);
        }
        if let Some((branch, switch)) = with_past_branch(model)
            && let Some((branch, ties)) = Self::with_own_types(&branch)
        {
            return Ok((branch, Self { switch: Some(switch), ..ties }));
        }
        fail!(
            Graph,
            "the model has no past to tie: no input of [batch, heads, positions, width] comes back as an output with \
             new positions. Export it with its cache, or run it as a predictor"
        )
    }

    /// A model of 16 bits may take and give `f32`. Its pasts get the type that it casts them to, so the cache has that.
    fn with_own_types(model: &Model) -> Option<(Model, Self)> {
        let ties = Some(Self::of(model)).filter(|ties| !ties.pasts.is_empty())?;
        let mut graph = model.graph().clone();
        for input in graph.inputs.iter_mut().filter(|input| ties.is_past(&input.name)) {
            let cast = graph.nodes.iter().find(|node| node.op == "Cast" && node.inputs.first() == Some(&input.name));
            let to = cast.and_then(|cast| cast.attributes.iter().find(|attribute| attribute.name == "to"));
            if let Some((to, ty)) = to.zip(input.ty.as_mut().and_then(|ty| ty.tensor.as_mut())) {
                ty.data_type = to.int().try_into().ok()?;
            }
        }
        let model = model.with_graph(graph);
        let ties = Self::of(&model);
        (!ties.pasts.is_empty()).then_some((model, ties))
    }

    fn of(model: &Model) -> Self {
        let graph = model.graph();
        let copies = graph.nodes.iter().filter(|node| matches!(&*node.op, "Identity" | "Cast"));
        let sources: HashMap<&String, &String> =
            copies.filter_map(|node| node.outputs.first().zip(node.inputs.first())).collect();
        let source =
            |name| std::iter::successors(Some(name), |name| sources.get(name).copied()).take(1 + sources.len()).last();
        let results: HashSet<&String> = graph.outputs.iter().filter_map(|output| source(&output.name)).collect();
        let ports = model.inputs();
        let could_be_past = |port: &&Port| {
            matches!(port.dtype(), Ok(DType::F32 | DType::F16 | DType::Bf16))
                && port.shape().is_some_and(|shape| shape.len() == 4)
        };

        let mut pasts = BTreeMap::new();
        let mut continuations = HashSet::new();
        for node in &graph.nodes {
            for &[input, output] in continued(node) {
                let past = ports
                    .iter()
                    .filter(could_be_past)
                    .find(|port| node.inputs.get(input).and_then(source).is_some_and(|name| name == port.name()));
                if let (Some(past), Some(present)) =
                    (past, node.outputs.get(output).filter(|name| results.contains(name)))
                {
                    pasts.insert(past.name().to_string(), past.clone());
                    continuations.insert(present);
                }
            }
        }
        let presents =
            graph.outputs.iter().filter(|output| source(&output.name).is_some_and(|name| continuations.contains(name)));
        Self {
            presents: presents.map(|output| output.name.clone()).collect(),
            growing: ports.iter().filter(|port| grows(port)).map(|port| port.name().into()).collect(),
            pasts,
            switch: None,
        }
    }

    pub fn is_past(&self, input: &str) -> bool {
        self.pasts.contains_key(input)
    }

    pub fn is_present(&self, output: &str) -> bool {
        self.presents.contains(output)
    }

    /// Any one of the presents.
    pub fn present(&self) -> &str {
        self.presents.first().map_or("", String::as_str)
    }

    pub fn grows(&self, input: &str) -> bool {
        self.growing.contains(input)
    }
}
