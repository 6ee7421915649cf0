//! `#[program]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{Error, FnArg, Ident, ItemFn, Pat, PatIdent, PatType, ReturnType, Type, ext::IdentExt, parse_quote};

fn is_tensor(argument_type: &Type) -> bool {
    let path = match argument_type {
        Type::Macro(invocation) => &invocation.mac.path,
        Type::Path(path) => &path.path,
        Type::Group(group) => return is_tensor(&group.elem),
        _ => return false,
    };
    path.segments.last().is_some_and(|segment| segment.ident == "Tensor")
}

/// Whether it is a tuple or an array with a tensor in it.
fn has_tensor(argument_type: &Type) -> bool {
    let is_or_has = |part: &Type| is_tensor(part) || has_tensor(part);
    match argument_type {
        Type::Tuple(tuple) => tuple.elems.iter().any(is_or_has),
        Type::Array(array) => is_or_has(&array.elem),
        Type::Group(group) => has_tensor(&group.elem),
        _ => false,
    }
}

pub fn expand(options: TokenStream, function: ItemFn) -> TokenStream {
    let mut errors = crate::refuse_options("program", &options).unwrap_or_default();
    let size_checks = crate::graph::size_checks(&function);
    let constant_checks = crate::braces::constant_checks(&function, &[&function.sig.generics]);
    let ItemFn { attrs, vis, mut sig, block, .. } = function;
    let [graph, tracer] = ["graph", "tracer"].map(|name| Ident::new(name, Span::mixed_site()));

    let mut uploads = Vec::new();
    let mut bindings = Vec::new();
    let mut names = Vec::new();
    let mut types = Vec::new();
    for argument in std::mem::take(&mut sig.inputs) {
        match &argument {
            FnArg::Typed(PatType { pat, ty, .. }) if is_tensor(ty) => {
                let Pat::Ident(pattern) = &**pat else {
                    errors.extend(
                        Error::new_spanned(pat, "give this tensor a plain name, which errors will use")
                            .into_compile_error(),
                    );
                    continue;
                };
                let name = &pattern.ident;
                let text = pattern.ident.unraw().to_string();
                uploads.push(quote!(let #pat: #ty = #tracer.argument(#text);));
                names.push(name.clone());
                types.push(ty.clone());
                continue;
            }
            FnArg::Typed(PatType { ty, .. }) if has_tensor(ty) => {
                let message = "to upload these, make each tensor an argument; to pass them through, take a reference";
                errors.extend(Error::new_spanned(ty, message).into_compile_error());
            }
            FnArg::Typed(PatType { pat, .. }) => {
                if let Pat::Ident(PatIdent { ident, .. }) = &**pat {
                    bindings.push(quote!((&::tilewright::__private::Probe(&#ident)).bind_if_dim(#tracer);));
                }
            }
            _ => {}
        }
        sig.inputs.push(argument);
    }
    sig.inputs.insert(usize::from(sig.receiver().is_some()), parse_quote!(#graph: &::tilewright::Graph));
    let result = match &sig.output {
        ReturnType::Default => quote!(()),
        ReturnType::Type(_, result) => result.to_token_stream(),
    };
    let (input_names, input_types) = match (&names[..], &types[..]) {
        ([name], [input_type]) => (quote!(#name), quote!(#input_type)),
        _ => (quote!((#(#names),*)), quote!((#(#types),*))),
    };
    sig.output = parse_quote!(-> ::tilewright::Program<#input_types, #result>);
    let name = sig.ident.unraw().to_string();
    quote! {
        #errors
        #(#attrs)*
        #[track_caller]
        #[allow(clippy::type_complexity, clippy::redundant_closure_call)]
        #vis #sig {
            #constant_checks
            #size_checks
            ::tilewright::__private::program(#graph, #name, |#tracer| {
                #[allow(unused_imports)]
                use ::tilewright::__private::{BindDim as _, BindNothing as _};
                #(#bindings)*
                #(#uploads)*
                (#input_names, (|| -> #result #block)())
            })
        }
    }
}
