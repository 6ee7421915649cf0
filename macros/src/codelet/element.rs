//! Element codelets: functions of numbers. Those of `f32` alone are compiled to vector code of their own.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Error, FnArg, GenericParam, Ident, ItemFn, Pat, Path, Result, ReturnType, Type, spanned::Spanned};

use super::lift::{is_integer, lift};
use super::{is_named, mixed, unwrapped};

const MAX_INPUTS: usize = 16;
const MAX_OUTPUTS: usize = 8;
/// Forward mode takes a pass for each input, so beyond these the gradient is left to the interpreter's reverse mode.
const MAX_GENERATED_INPUTS: usize = 4;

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

/// The type that a codelet computes in for one in its signature.
fn kind(candidate: &Type, floats: &[Ident]) -> Option<Ident> {
    let Type::Path(path) = unwrapped(candidate) else { return None };
    let name = path.path.get_ident()?;
    if floats.contains(name) {
        return Some(Ident::new("f32", name.span()));
    }
    (is_integer(candidate) || is_named(candidate, |name| name == "bool")).then(|| name.clone())
}

/// The type of each result, and whether they come as a tuple.
fn results(function: &ItemFn, floats: &[Ident]) -> Result<(Vec<Ident>, bool)> {
    let message = "an element codelet returns `f32`, an integer or `bool`, or a tuple of up to 8 of them";
    let ReturnType::Type(_, result) = &function.sig.output else {
        return Err(Error::new_spanned(&function.sig.ident, message));
    };
    let (parts, is_tuple) = match unwrapped(result) {
        Type::Tuple(tuple) => (Vec::from_iter(&tuple.elems), true),
        single => (vec![single], false),
    };
    let kinds: Option<Vec<Ident>> = parts.into_iter().map(|part| kind(part, floats)).collect();
    let kinds = kinds.filter(|kinds| (1..=MAX_OUTPUTS).contains(&kinds.len()));
    Ok((kinds.ok_or_else(|| Error::new_spanned(result, message))?, is_tuple))
}

/// An element codelet, taken apart.
pub struct Parts<'a> {
    pub patterns: Vec<&'a Pat>,
    /// What the outer function calls its arguments.
    pub names: Vec<Ident>,
    pub input_types: Vec<Ident>,
    pub output_types: Vec<Ident>,
    is_tuple: bool,
    /// The handle through which the lifted `body` computes.
    pub real: Ident,
    pub body: TokenStream,
}

impl<'a> Parts<'a> {
    fn of(function: &'a ItemFn) -> Result<Self> {
        let floats = float_names(function)?;
        let (output_types, is_tuple) = results(function, &floats)?;
        if !(1..=MAX_INPUTS).contains(&function.sig.inputs.len()) {
            let message = "an element codelet takes from 1 to 16 arguments";
            return Err(Error::new(function.sig.paren_token.span.join(), message));
        }
        let (mut patterns, mut names, mut input_types) = (Vec::new(), Vec::new(), Vec::new());
        for argument in &function.sig.inputs {
            let FnArg::Typed(argument) = argument else { continue };
            let message = "an element codelet takes `f32`, integers from 8 to 64 bits and `bool`; for other types, write \
                           a slice codelet over `&[T]`";
            input_types.push(kind(&argument.ty, &floats).ok_or_else(|| Error::new_spanned(&argument.ty, message))?);
            patterns.push(&*argument.pat);
            names.push(match &*argument.pat {
                Pat::Ident(pattern) if !pattern.ident.to_string().starts_with('_') => pattern.ident.clone(),
                _ => format_ident!("argument_{}", names.len(), span = Span::mixed_site()),
            });
        }
        let real = Ident::new("real", Span::mixed_site());
        let body = lift(&function.block, &real, &floats, &patterns);
        let mut parts = Self { patterns, names, input_types, output_types, is_tuple, real, body: TokenStream::new() };
        parts.body = body.unwrap_or_else(|error| parts.stand_in(error));
        Ok(parts)
    }

    /// What replaces a body with an error. The signature still stands, so callers on tensors report nothing more.
    fn stand_in(&self, error: Error) -> TokenStream {
        let error = error.into_compile_error();
        let named = self.names.iter().zip(&self.patterns);
        let ignored = named.filter(|(name, pattern)| matches!(pattern, Pat::Ident(own) if own.ident == **name));
        let ignored = ignored.map(|(name, _)| name);
        let zeros =
            self.together(self.output_types.iter().map(|kind| quote!(<#kind as ::core::default::Default>::default())));
        let real = &self.real;
        quote!({ #error #(let _ = #ignored;)* ::tilewright::__private::Lift::lift(#zeros, #real) })
    }

    /// One part for each result, as the function returns them.
    pub fn together(&self, parts: impl Iterator<Item = TokenStream>) -> TokenStream {
        if self.is_tuple { quote!((#(#parts,)*)) } else { quote!(#(#parts)*) }
    }
}

pub fn expand(function: &ItemFn, derivative: Option<&Path>) -> Result<TokenStream> {
    let parts = Parts::of(function)?;
    if parts.input_types.iter().chain(&parts.output_types).any(|kind| kind != "f32") {
        let message = "only an element codelet of `f32` alone can name its derivative: call one from this codelet";
        return derivative
            .map_or_else(|| Ok(mixed::expand(function, &parts)), |path| Err(Error::new_spanned(path, message)));
    }
    let ItemFn { attrs, vis, sig, .. } = function;
    let Parts { patterns, names, real, body, .. } = &parts;
    let (inputs, outputs) = (parts.input_types.len(), parts.output_types.len());
    let private = quote!(::tilewright::__private);
    let results: Vec<Ident> =
        (0..outputs).map(|index| format_ident!("result_{index}", span = Span::mixed_site())).collect();
    let result_pattern = parts.together(results.iter().map(|result| quote!(#result)));
    let result_type = parts.together(results.iter().map(|_| quote!(__Output)));
    let lifted_type = parts.together(results.iter().map(|_| quote!(#private::Number<__Real>)));
    let types: Vec<Ident> = (0..inputs).map(|index| format_ident!("__Input{index}")).collect();
    let type_list = types.iter().rev().fold(quote!(()), |rest, first| quote!((#first, #rest)));
    let name = &sig.ident;
    let text = sig.ident.to_string();
    let native = native_item(&quote!(__Body), inputs, outputs);
    let derivative = match derivative {
        Some(path) => Some(derivative_item(path, real, inputs, outputs)),
        None => (inputs <= MAX_GENERATED_INPUTS).then(|| generated_item(&text, inputs, outputs)),
    };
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
                #native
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

/// The constant that holds the compiled code of `codelet`. A debug build has none, and interprets the body.
fn native_item(codelet: &TokenStream, inputs: usize, outputs: usize) -> TokenStream {
    let private = quote!(::tilewright::__private);
    quote! {
        #[cfg(debug_assertions)]
        const NATIVE: ::core::option::Option<#private::Native> = ::core::option::Option::None;
        #[cfg(not(debug_assertions))]
        const NATIVE: ::core::option::Option<#private::Native> = {
            // Not generic, so that it is compiled once, in this crate.
            #[inline(never)]
            fn native(cpu: #private::Cpu, registers: &mut #private::Registers<'_>, inputs: &[usize], outputs: &[usize]) {
                #private::run_native::<#codelet, #inputs, #outputs>(cpu, registers, inputs, outputs);
            }
            ::core::option::Option::Some(native)
        };
    }
}

/// The constant that traces the generated gradient.
fn generated_item(name: &str, inputs: usize, outputs: usize) -> TokenStream {
    let private = quote!(::tilewright::__private);
    let arity = inputs + outputs;
    let text = format!("{name} gradient");
    let native = native_item(&quote!(__Gradient), arity, inputs);
    let [real, arguments] = ["real", "arguments"].map(|name| Ident::new(name, Span::mixed_site()));
    quote! {
        const GENERATED: ::core::option::Option<fn() -> #private::Function> = {
            struct __Gradient;

            impl #private::Codelet<#arity, #inputs> for __Gradient {
                const NAME: &'static str = #text;
                const IS_GENERATED: bool = true;
                #native

                #[inline(always)]
                fn evaluate<__Real: #private::Real>(
                    #real: __Real,
                    #arguments: [#private::Number<__Real>; #arity],
                ) -> [#private::Number<__Real>; #inputs] {
                    #private::forward_gradient::<__Body, __Real, #inputs, #outputs>(#real, &#arguments)
                }
            }

            ::core::option::Option::Some(#private::trace::<__Gradient, #arity, #inputs>)
        };
    }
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
