"""The grammar that a request puts on its answer."""

from ..engine.answer_form import AnswerForm, Content, Signature
from ..engine.grammar import CompiledSchema
from .body import check_schema_size
from .errors import ApiError
from .prompt import ChatPrompt
from .service import Service


def answer_form(content: Content | None, prompt: ChatPrompt) -> AnswerForm | None:
    """A tool that is not strict takes any object, unless a call to it is demanded."""
    template, offer = prompt.template, prompt.offer
    functions = [tool.function for tool in offer.demanded or offer.tools]
    if content is None and not offer.demanded and not any(function.strict for function in functions):
        return None
    signatures = [
        Signature(each.name, each.parameters if each.strict or offer.demanded else {}, each.strict)
        for each in functions
    ]
    try:
        check_schema_size([each.parameters for each in signatures])
    except ApiError:
        signatures = [each if each.strict else each._replace(parameters={}) for each in signatures]
    form = AnswerForm(content, signatures, template.calls if functions else None, bool(offer.demanded), offer.parallel)
    if template.starts_in_reasoning(prompt.ids, prompt.begun):
        return form._replace(reasoning="open")
    return form._replace(reasoning="optional") if prompt.may_reason else form


def compiled(service: Service, form: AnswerForm | None) -> CompiledSchema | None:
    if form is None:
        return None
    content = list(form.content) if isinstance(form.content, tuple) else form.content
    check_schema_size([content, *(function.parameters for function in form.functions)])
    return service.engine.compile_schema(form)
