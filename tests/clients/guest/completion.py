"""Streams a completion. The mock sends the next event only once it is asked for a model."""

from openai import OpenAI

client = OpenAI(max_retries=0)
messages = [{"role": "user", "content": "Count to three."}]
for chunk in client.chat.completions.create(model="mock", messages=messages, stream=True):
    print(chunk.choices[0].delta.content)
    client.models.retrieve("next")
