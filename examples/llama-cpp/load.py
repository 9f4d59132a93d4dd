"""Keep some conversations going through the gateway with the official client, then stop."""

import argparse
import asyncio
import sys
import time
from collections import Counter

from openai import APIError, AsyncOpenAI


async def converse(client: AsyncOpenAI, until_s: float, endings: Counter[str]) -> None:
    while time.monotonic() < until_s:
        question = f"Tell me a story about {endings.total() + 2} lighthouses."
        ending = "cut"
        try:
            stream = await client.chat.completions.create(
                model="smol",
                messages=[{"role": "user", "content": question}],
                max_tokens=24,
                stream=True,
            )
            async for chunk in stream:
                if chunk.choices and chunk.choices[0].finish_reason:
                    ending = "whole"
        except APIError as error:
            ending = "failed"
            print(error, file=sys.stderr)
            await asyncio.sleep(1)
        endings[ending] += 1


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()

    endings: Counter[str] = Counter()
    until_s = time.monotonic() + options.seconds
    async with AsyncOpenAI(base_url=options.url, api_key="unused", max_retries=0) as client:
        await asyncio.gather(*(converse(client, until_s, endings) for _ in range(options.clients)))
    print(f"{endings['whole']} whole, {endings['cut']} cut, {endings['failed']} failed")
    return 1 if endings["cut"] or endings["failed"] else 0


sys.exit(asyncio.run(main()))
