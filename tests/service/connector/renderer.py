"""vLLM's own way from a request body to token IDs: its request models, its conversions and its renderer."""

import copy
import inspect

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tokenizers.hf import get_cached_tokenizer

from tests.service.connector.engine import base_config

CONTEXT = 2**18
REFUSALS = (ValueError, VLLMValidationError)


class Renderer:
    """`folder` holds a model's configuration and its tokenizer, which is `tokenizer`."""

    def __init__(self, folder, tokenizer):
        config = base_config(folder, context=CONTEXT, step_tokens=CONTEXT)
        # 0.35 requires these. In 0.36 they are the inner renderer's defaults.
        template = {"chat_template": None, "chat_template_content_format": "auto"}
        takes_template = "chat_template" in inspect.signature(OnlineRenderer).parameters
        self._online = OnlineRenderer(
            config.model_config,
            HfRenderer(config, get_cached_tokenizer(tokenizer)),
            request_logger=None,
            enable_auto_tools=True,
            tool_parser="hermes",
            **(template if takes_template else {}),
        )
        self._merges = AnthropicServingMessages._should_merge_inline_system(self._online)

    async def tokens(self, path, body):
        """Raises whatever vLLM refuses the body with."""
        body = {"model": "any"} | copy.deepcopy(body)
        if path == "/v1/responses":
            rendered = await self._online.render_responses(ResponsesRequest.model_validate(body))
            return rendered.engine_input["prompt_token_ids"]
        if path == "/v1/messages":
            given = AnthropicMessagesRequest.model_validate(body)
            request = AnthropicServingMessages.to_chat_completion_request(given, merge_inline_system=self._merges)
        else:
            request = ChatCompletionRequest.model_validate(body)
        _, (prompt,) = await self._online.render_chat(request)
        return prompt["prompt_token_ids"]
