//! Element codelets that take or give integers or `bool`.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Ident, ItemFn};

use super::element::Parts;

pub fn expand(function: &ItemFn, parts: &Parts<'_>) -> TokenStream {
    let ItemFn { attrs, vis, sig, .. } = function;
    let Parts { patterns, names, input_types, output_types, real, body, .. } = parts;
    let private = quote!(::tilewright::__private);
    let (inputs, outputs) = (input_types.len(), output_types.len());
    let locals = |prefix: &str, count: usize| {
        Vec::from_iter((0..count).map(|index| format_ident!("{prefix}_{index}", span = Span::mixed_site())))
    };
    let (untyped, results) = (locals("untyped", inputs), locals("result", outputs));
    let types: Vec<Ident> = (0..inputs).map(|index| format_ident!("__Input{index}")).collect();
    let carriers = types.iter().zip(input_types).map(|(own, kind)| quote!(<#own as #private::Takes<#kind>>::Carrier));
    let carriers = carriers.rev().fold(quote!(()), |rest, first| quote!((#first, #rest)));
    let gives = Vec::from_iter(output_types.iter().map(|kind| quote!(<__Output as #private::Gives<#kind>>)));
    let result_type = parts.together(gives.iter().map(|gives| quote!(#gives::Value)));
    let result_value = parts.together(gives.iter().zip(&results).map(|(gives, result)| quote!(#gives::give(#result))));
    let result_pattern = parts.together(results.iter().map(|result| quote!(#result)));
    let lifted_type = parts.together(output_types.iter().map(|kind| quote!(<#kind as #private::Kind>::Lifted<__Real>)));
    let name = &sig.ident;
    let text = name.to_string();
    // Uses the bounds, so that their imports do not look unused.
    let generics = &sig.generics;
    let bounds = &sig.generics.where_clause;
    quote! {
        #(#attrs)*
        #[track_caller]
        #[allow(clippy::too_many_arguments, clippy::type_complexity)]
        #vis fn #name<#(#types,)* __Output>(#(#names: #types),*) -> #result_type
        where
            #(#types: #private::Takes<#input_types> + #private::Pass<<__Output as #private::Carrier>::Handle>,)*
            #carriers: #private::Carriers<Carrier = __Output>,
            __Output: #private::Carrier #(+ #private::Gives<#output_types>)*,
        {
            #[allow(dead_code, clippy::extra_unused_type_parameters)]
            fn __bounds #generics() #bounds {}

            struct __Body;

            impl #private::Mixed<#inputs, #outputs> for __Body {
                const NAME: &'static str = #text;
                const INPUTS: [#private::DType; #inputs] = [#(<#input_types as #private::Element>::DTYPE),*];
                const OUTPUTS: [#private::DType; #outputs] = [#(<#output_types as #private::Element>::DTYPE),*];

                #[allow(unused_parens, unused_braces, clippy::precedence, clippy::double_parens)]
                fn evaluate<__Real: #private::Real>(
                    #real: __Real,
                    [#(#untyped),*]: [#private::Untyped<__Real>; #inputs],
                ) -> [#private::Untyped<__Real>; #outputs] {
                    #(let #patterns = <#input_types as #private::Kind>::typed(#untyped);)*
                    let #result_pattern: #lifted_type = #body;
                    [#(<#output_types as #private::Kind>::untyped(#results)),*]
                }
            }

            let [#(#results),*] =
                <__Output as #private::Carrier>::apply::<__Body, #inputs, #outputs>([#(#private::Pass::pass(#names)),*]);
            #result_value
        }
    }
}
