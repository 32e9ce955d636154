import asyncio
from urllib.error import HTTPError
from urllib.request import urlopen

import uvicorn
from conftest import listener
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route

import watchd
from watchd.asgi import ForwardMiddleware


def post(url, body):
    try:
        with urlopen(url, body, timeout=60) as response:
            return response.status, response.read().decode()
    except HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def test_a_request_follows_its_key_to_another_member_with_its_body(users):
    stream_ended = asyncio.Event()

    async def endless():
        try:
            yield "first"
            await asyncio.Future()
        finally:
            stream_ended.set()

    async def serve(client, tasks, before_read):
        bound, address = listener()
        group = await client.group(users, users, advertise=address)
        await group.ready()

        async def echo(request):
            body = await request.body()
            await before_read(body)
            key = request.path_params["key"]
            if body == b"fail":
                raise RuntimeError
            if body == b"endless":
                return StreamingResponse(endless())
            async with asyncio.TaskGroup() as reads:
                read = reads.create_task(group.read(key, watchd.LINEARIZABLE))
            email = read.result().value.get(key)["email"]
            return PlainTextResponse(f"{address} {email} {request.url.query} {body.decode()}", 201)

        options = {"group": group, "key": lambda scope: scope["path"][1:], "body_limit": 10}
        middleware = [Middleware(ForwardMiddleware, **options)]
        mounted = Starlette(routes=[Route("/{key}", echo, methods=["POST"])])
        app = Starlette(routes=[Mount("/", mounted)], middleware=middleware)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical"))
        tasks.append((server, asyncio.create_task(server.serve([bound]))))
        return group

    async def run():
        client = await watchd.aio.connect()
        tasks, groups = [], []

        async def hand_over(body):
            if body == b"move" and len(groups) == 1:
                groups.append(None)
                groups[1] = await serve(client, tasks, hand_over)
                await groups[0].leave()

        groups.append(await serve(client, tasks, hand_over))

        async def ask(target, body):
            return await asyncio.to_thread(post, f"http://{groups[0].address}/{target}", body)

        assert await ask("1", b"stay") == (201, f"{groups[0].address} u1  stay")
        assert (await ask("1", b"x" * 11))[0] == 413
        assert (await ask("one", b""))[0] == 400
        assert await ask("1", b"fail") == (500, "Internal Server Error")
        assert await ask("2?a=%20", b"move") == (201, f"{groups[1].address} u2 a=%20 move")
        url = f"http://{groups[0].address}/1"
        (await asyncio.to_thread(urlopen, url, b"endless")).close()
        await asyncio.wait_for(stream_ended.wait(), 60)
        for server, task in tasks:
            server.should_exit = True
            await task

    asyncio.run(run())
