//! Element codelets: functions of `f32`.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Error, FnArg, GenericParam, Ident, ItemFn, Path, Result, ReturnType, Type, spanned::Spanned};

use super::{is_named, lift::Lifter, unwrapped};

const MAX_INPUTS: usize = 16;
const MAX_OUTPUTS: usize = 8;

/// The names that mean a float: `f32`, and the function's type parameters.
fn float_names(function: &ItemFn) -> Result<Vec<Ident>> {
    let name = |parameter: &GenericParam| match parameter {
        GenericParam::Type(parameter) => Ok(parameter.ident.clone()),
        other => {
            Err(Error::new_spanned(other, "an element codelet may be generic only over a `Float`; use a `const` item"))
        }
    };
    function.sig.generics.params.iter().map(name).chain([Ok(Ident::new("f32", Span::call_site()))]).collect()
}

/// How many results there are, and whether they come as a tuple.
fn results(function: &ItemFn, floats: &[Ident]) -> Result<(usize, bool)> {
    let is_float = |candidate: &Type| is_named(candidate, |name| floats.contains(name));
    let message = "an element codelet returns `f32`, or a tuple of up to 8 of them";
    match &function.sig.output {
        ReturnType::Type(_, result) => match unwrapped(result) {
            Type::Tuple(tuple)
                if (1..=MAX_OUTPUTS).contains(&tuple.elems.len()) && tuple.elems.iter().all(is_float) =>
            {
                Ok((tuple.elems.len(), true))
            }
            single if is_float(single) => Ok((1, false)),
            other => Err(Error::new_spanned(other, message)),
        },
        ReturnType::Default => Err(Error::new_spanned(&function.sig.ident, message)),
    }
}

pub fn expand(function: &ItemFn, derivative: Option<&Path>) -> Result<TokenStream> {
    let ItemFn { attrs, vis, sig, block, .. } = function;
    let floats = float_names(function)?;
    let (outputs, is_tuple) = results(function, &floats)?;
    let inputs = sig.inputs.len();
    if !(1..=MAX_INPUTS).contains(&inputs) {
        return Err(Error::new(sig.paren_token.span.join(), "an element codelet takes from 1 to 16 arguments"));
    }
    let mut patterns = Vec::new();
    let mut names = Vec::new();
    for argument in &sig.inputs {
        let FnArg::Typed(argument) = argument else { continue };
        if !is_named(&argument.ty, |name| floats.contains(name)) {
            let message = "an element codelet takes only `f32`; for other types, write a slice codelet over `&[T]`";
            return Err(Error::new_spanned(&argument.ty, message));
        }
        patterns.push(&*argument.pat);
        names.push(match &*argument.pat {
            syn::Pat::Ident(pattern) if !pattern.ident.to_string().starts_with('_') => pattern.ident.clone(),
            _ => format_ident!("argument_{}", names.len(), span = Span::mixed_site()),
        });
    }

    let private = quote!(::tilewright::__private);
    let real = Ident::new("real", Span::mixed_site());
    // After an error in the body the signature still stands, so callers on tensors report nothing more.
    let body = Lifter::new(&real, &floats, &patterns).body(block).unwrap_or_else(|error| {
        let error = error.into_compile_error();
        let zeros = vec![quote!(0f32); outputs];
        let ignored = names
            .iter()
            .zip(&patterns)
            .filter(|(name, pattern)| matches!(pattern, syn::Pat::Ident(own) if own.ident == **name));
        let ignored = ignored.map(|(name, _)| name);
        let zeros = if is_tuple { quote!((#(#zeros,)*)) } else { quote!(0f32) };
        quote!({ #error #(let _ = #ignored;)* #private::Lift::lift(#zeros, #real) })
    });
    let results: Vec<Ident> =
        (0..outputs).map(|index| format_ident!("result_{index}", span = Span::mixed_site())).collect();
    let together = |parts: Vec<TokenStream>| if is_tuple { quote!((#(#parts,)*)) } else { quote!(#(#parts)*) };
    let result_pattern = together(results.iter().map(|result| quote!(#result)).collect());
    let result_type = together(vec![quote!(__Output); outputs]);
    let lifted_type = together(vec![quote!(#private::Number<__Real>); outputs]);
    let types: Vec<Ident> = (0..inputs).map(|index| format_ident!("__Input{index}")).collect();
    let type_list = types.iter().rev().fold(quote!(()), |rest, first| quote!((#first, #rest)));
    let derivative = derivative.map(|path| derivative_item(path, &real, inputs, outputs));
    let name = &sig.ident;
    let text = sig.ident.to_string();
    // Uses the bounds, so that their imports do not look unused.
    let generics = &sig.generics;
    let bounds = &sig.generics.where_clause;
    Ok(quote! {
        #(#attrs)*
        #[inline(always)]
        #[track_caller]
        #[allow(clippy::too_many_arguments)]
        #vis fn #name<#(#types: #private::Operand<__Output>,)* __Output: #private::Value>(#(#names: #types),*) -> #result_type
        where
            #type_list: #private::Arguments<Value = __Output>,
        {
            #[allow(dead_code, clippy::extra_unused_type_parameters)]
            fn __bounds #generics() #bounds {}

            struct __Body;
            #private::inventory::submit!(#private::LinkedElement(#text, #private::trace::<__Body, #inputs, #outputs>));

            impl #private::Codelet<#inputs, #outputs> for __Body {
                const NAME: &'static str = #text;
                #[cfg(debug_assertions)]
                const NATIVE: ::core::option::Option<#private::Native> = ::core::option::Option::None;
                #[cfg(not(debug_assertions))]
                const NATIVE: ::core::option::Option<#private::Native> = {
                    // Not generic, so that it is compiled once, in this crate.
                    #[inline(never)]
                    fn native(cpu: #private::Cpu, registers: &mut [#private::Register], inputs: &[usize], outputs: &[usize], length: usize) {
                        #private::run_native::<__Body, #inputs, #outputs>(cpu, registers, inputs, outputs, length);
                    }
                    ::core::option::Option::Some(native)
                };
                #derivative

                #[inline(always)]
                #[allow(unused_parens, unused_braces, clippy::precedence, clippy::double_parens)]
                fn evaluate<__Real: #private::Real>(
                    #real: __Real,
                    [#(#patterns),*]: [#private::Number<__Real>; #inputs],
                ) -> [#private::Number<__Real>; #outputs] {
                    let #result_pattern: #lifted_type = #body;
                    [#(#results),*]
                }
            }

            let [#(#results),*] = __Output::apply::<__Body, #inputs, #outputs>([#(#private::Operand::into_argument(#names)),*]);
            #result_pattern
        }
    })
}

/// The constant that traces the user's derivative: a codelet of the inputs and the outputs' gradients.
fn derivative_item(path: &Path, real: &Ident, inputs: usize, outputs: usize) -> TokenStream {
    let private = quote!(::tilewright::__private);
    let arity = inputs + outputs;
    let names = |prefix: &str, count| {
        (0..count).map(|index| format_ident!("{prefix}_{index}", span = Span::mixed_site())).collect::<Vec<_>>()
    };
    let arguments = names("argument", arity);
    let gradients = names("gradient", inputs);
    let call = quote_spanned!(path.span()=> #path(#(#arguments),*));
    let text = quote!(#path).to_string();
    quote! {
        const DERIVATIVE: ::core::option::Option<fn() -> #private::Function> = {
            struct __Derivative;

            impl #private::Codelet<#arity, #inputs> for __Derivative {
                const NAME: &'static str = #text;
                const NATIVE: ::core::option::Option<#private::Native> = ::core::option::Option::None;

                #[allow(unused_parens)]
                fn evaluate<__Real: #private::Real>(
                    #real: __Real,
                    [#(#arguments),*]: [#private::Number<__Real>; #arity],
                ) -> [#private::Number<__Real>; #inputs] {
                    let (#(#gradients),*) = #call;
                    [#(#gradients),*]
                }
            }

            ::core::option::Option::Some(#private::trace::<__Derivative, #arity, #inputs>)
        };
    }
}
