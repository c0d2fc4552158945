"""Uses the chat in Chromium pages: `browser.py SERVER_EXECUTABLE [SCREENSHOT_DIRECTORY]`."""

import asyncio
import subprocess
import sys

import websockets
from chromium import Page, launch
from relay import Relay

MARKUP = "<img src=x onerror=alert(1)> & <b>bold</b>"
RECONNECTING = "Reconnecting… Your messages will be sent when the connection is back."
SAID, UNSENT = "#log .line p", "#unsent p"
NAME_TAKEN = "Someone in this room has that name."

# Only the test fires the page's 5 s response timeout, so that CPU load cannot cause a reconnection.
MANUAL_TIMEOUT_SCRIPT = """{
  const { setTimeout, clearTimeout } = window;
  let onTimeout;
  window.cancelledTimeoutCount = 0;
  window.setTimeout = (callback, ms) => ms === 5000 ? void (onTimeout = callback) : setTimeout(callback, ms);
  window.clearTimeout = (id) => {
    if (onTimeout) cancelledTimeoutCount++;
    onTimeout = undefined;
    clearTimeout(id);
  };
  window.fireTimeout = () => !!onTimeout && (onTimeout(), true);
}"""


class Server:
    def start(self):
        command = [sys.argv[1], "--listen", "127.0.0.1:0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().split()[-1]

    def stop(self):
        self.process.kill()
        self.process.wait()


server = Server()


async def two_people_chat(visit):
    one = await visit()
    await one.enter("name", "first")
    await one.shows("#people li", "first")

    two = await visit()
    await two.enter("name", "First")
    await two.shows("#problem", NAME_TAKEN)
    await two.save_screenshot("door")
    await two.enter("name", "<i>second</i>")
    for page in one, two:
        await page.shows("#people li", "<i>second</i>", "first")

    said = []
    for author, text in [(one, "Does markup stay text?"), (two, MARKUP), (one, "It does. Grüße!")]:
        await author.enter("text", text)
        said.append(text)
        for page in one, two:
            await page.shows(SAID, *said)
    assert await one.value("document.querySelectorAll('img, b, i').length") == 0
    await one.save_screenshot("chat")
    await two.save_screenshot("phone", width=390, scheme="dark")

    await two.click("#leave")
    await one.shows("#people li", "first")
    await one.shows(".note", "You joined", "<i>second</i> joined", "<i>second</i> left")
    # A close that was not clean would show as a problem.
    await two.shows("#join, #problem", "Join")


async def a_silent_cut_loses_nothing(visit):
    async with Relay(server.address) as relay:
        one, two = await visit("cut", "one", relay.address), await visit("cut", "two")
        await one.enter("text", "before")
        await one.shows(SAID, "before")
        relay.cut()
        await one.enter("text", MARKUP)
        await one.until("fireTimeout()", True)
        await one.shows("#status", RECONNECTING)
        await one.enter("text", "offline")
        await one.type("text", "half a thou")
        await one.shows(SAID, "before")
        await one.shows(UNSENT, MARKUP, "offline")
        await one.save_screenshot("cut")

        relay.mend()
        for page in one, two:
            await page.shows(SAID, "before", MARKUP, "offline")
            await page.shows("#people li", "one", "two")
        await one.shows(f"#status, {UNSENT}")
        await one.holds("text", "half a thou")
        # An idle page pings, and the pong cancels its timeout.
        await two.until(f"cancelledTimeoutCount > {await two.value('cancelledTimeoutCount')}", True)
        assert await two.value("document.body.innerText.includes('Connection lost')") is False


async def a_line_whose_echo_was_lost_shows_once(visit):
    async with Relay(server.address) as relay:
        one, two = await visit("echo", "one", relay.address), await visit("echo", "two")
        relay.cut(answers_only=True)
        for _ in range(2):
            await one.enter("text", "meant twice")
        await two.shows(SAID, "meant twice", "meant twice")
        await one.shows(UNSENT, "meant twice", "meant twice")
        relay.mend()
        await one.until("fireTimeout()", True)
        await one.shows(UNSENT)
        await one.enter("text", "last")
        for page in one, two:
            await page.shows(SAID, "meant twice", "meant twice", "last")


async def unsent_text_outlasts_a_lost_name_and_a_reload(visit):
    async with Relay(server.address) as relay:
        one, two = await visit("kept", "one", relay.address), await visit("kept", "two")
        await one.enter("text", "before")
        await one.shows(SAID, "before")
        relay.cut()
        relay.hang_up()
        await one.shows("#status", RECONNECTING)
        waiting = [str(number) for number in range(50)]
        for text in [*waiting, "one too many"]:
            await one.enter("text", text)
        await one.shows("#refusal", "50 messages are waiting already. Send this one after they have gone.")
        await two.shows("#people li", "two")
        other = await visit("kept", "One")
        relay.mend()
        await one.shows("#problem", NAME_TAKEN)

        await other.click("#leave")
        await two.shows("#people li", "two")
        await one.reload()
        await one.enter("name", "one")
        for page in one, two:
            await page.shows(SAID, "before", *waiting)
        await one.holds("text", "one too many")


async def messages_sent_during_a_restart_reach_both_pages(visit):
    async with Relay(server.address) as first_relay, Relay(server.address) as second_relay:
        one = await visit("restart", "one", first_relay.address)
        two = await visit("restart", "two", second_relay.address)
        await one.enter("text", "before")
        for page in one, two:
            await page.shows(SAID, "before")
        first_relay.cut()
        second_relay.cut()
        server.stop()
        for page, relay, text in [(one, first_relay, "from one"), (two, second_relay, "from two")]:
            relay.hang_up()
            await page.shows("#status", RECONNECTING)
            await page.enter("text", text)
        server.start()
        first_relay.target = server.address
        second_relay.target = server.address

        # Each page sends to an empty room.
        first_relay.mend()
        await one.shows(SAID, "before", "from one")
        await one.click("#leave")
        second_relay.mend()
        await two.shows(SAID, "before", "from one", "from two")
        await one.click("#join")
        await one.shows(SAID, "before", "from one", "from two")
        await one.shows(UNSENT)


async def reload_after_a_silent_cut_reclaims_the_name(visit):
    async with Relay(server.address) as relay:
        one, two = await visit("reload", "one", relay.address), await visit("reload", "two")
        relay.cut()
        await two.enter("text", "during the cut")
        relay.mend()
        await one.reload()
        await one.enter("name", "one")
        for page in one, two:
            await page.shows(SAID, "during the cut")
            await page.shows("#people li", "one", "two")


async def duplicated_tab_takes_over_the_name_once(visit):
    original, duplicate = await visit("duplicate", "one"), await visit("duplicate")
    state = await original.value("dispatchEvent(new Event('pagehide')), sessionStorage.webchat")
    await duplicate.call("Page.addScriptToEvaluateOnNewDocument", source=f"sessionStorage.webchat = {state!r}")
    await duplicate.reload()
    await duplicate.enter("name", "one")
    await original.shows("#problem", NAME_TAKEN)
    await duplicate.shows("#people li", "one")


async def unsent_messages_need_confirmation_under_another_name(visit):
    async with Relay(server.address) as relay:
        one, two = await visit("rename", "old", relay.address), await visit("rename", "two")
        relay.cut()
        for text in ["to discard", "to confirm"]:
            await one.enter("text", text)
        await one.click("#leave")
        relay.mend()
        await one.enter("name", "new")
        await one.shows("#unsent small", *["Not sent. Written as old"] * 2)
        await one.enter("text", "first as new")
        for page in one, two:
            await page.shows(SAID, "first as new")
        await one.shows(UNSENT, "to discard", "to confirm")
        await one.save_screenshot("rename", width=390)

        await one.click("#unsent .discard")
        await one.click("#unsent .send")
        for page in one, two:
            await page.shows(f"#log .name, {SAID}, {UNSENT}", "new", "first as new", "new", "to confirm")


async def log_follows_after_a_resize_and_never_overflows(visit):
    name = "W" * 32
    reader, author = await visit("layout", "reader"), await visit("layout", name)
    texts = []

    async def post_messages(count):
        for _ in range(count):
            texts.append(f"{len(texts)} " + "text that wraps " * 5)
            await author.enter("text", texts[-1])
        await reader.shows(SAID, *texts)

    last_message = "log.lastChild.getBoundingClientRect().bottom <= lines.getBoundingClientRect().bottom"
    await post_messages(15)
    for width, height in [(844, 390), (320, 640), (1000, 300), (390, 844)]:
        await reader.resize_viewport(width, height)
        await post_messages(1)
        assert await reader.value(last_message)
        assert await reader.value("[lines, chat, document.body].every(it => it.scrollWidth <= it.clientWidth)")
    await author.click("#leave")
    await author.click("#join")
    await author.shows("#title", "# layout")
    await reader.save_screenshot("long_name", width=390)

    # A new message does not move a log that the user has scrolled up.
    get_offset = "Math.round(log.firstChild.getBoundingClientRect().top)"
    offset = await reader.value(f"lines.scrollBy(0, -300), {get_offset}")
    await post_messages(1)
    assert abs(await reader.value(get_offset) - offset) <= 1


async def back_returns_to_the_join_form(visit):
    for linked_room, room in [(None, "private"), (None, "lobby"), ("linked", "private")]:
        page = await visit(linked_room)
        await page.type("room", room)
        await page.enter("name", f"back {linked_room}")
        await page.shows("#title", f"# {room}")
        await page.value("history.back()")
        await page.shows("#join, #title", "Join")
        await page.holds("room", linked_room or "lobby")


async def each_room_keeps_its_log_and_draft(visit):
    page = await visit("here", "one")
    await page.enter("text", "said here")
    await page.shows(SAID, "said here")
    await page.type("text", "meant for here")
    await page.value("location.href = '/#There'")
    await page.shows("#title, #people li", "# there", "one")
    await page.shows(SAID)
    await page.holds("text", "")

    await page.value("history.back()")
    await page.shows("#title, #people li", "# here", "one")
    await page.holds("text", "meant for here")
    await page.click("#leave")
    await page.click("#join")
    await page.shows(SAID, "said here")

    await page.value("location.href = '/#no/room'")
    await page.shows("#problem", "A room is 1 to 32 letters (a to z), digits and hyphens.")
    await page.value("location.href = '/#elsewhere'")
    await page.holds("room", "elsewhere")
    await page.click("#join")
    await page.shows("#title", "# elsewhere")
    await page.holds("text", "")


async def limits_are_stated_and_nothing_is_cut(visit):
    page = await visit("limits")
    await page.shows("small", "Up to 32 characters", "Up to 32 letters, digits and hyphens")
    await page.enter("name", "n" * 33)
    await page.shows("#problem", "This name has 33 characters. The limit is 32.")
    await page.holds("name", "n" * 33)
    for name, code in [("\u200b", "200B"), ("one\u200d", "200D"), ("\u3164", "3164"), ("a\u202eb", "202E")]:
        await page.enter("name", name)
        await page.shows("#problem", f"The name has an invisible character, U+{code}.")
    await visit("limits", "山田\u3000Jos\u00e9")
    await page.enter("name", "山田 Jose\u0301")
    await page.shows("#problem", NAME_TAKEN)
    await page.enter("name", "🙂" * 32)
    await page.shows("#people li", "🙂" * 32, "山田\u3000Jos\u00e9")

    assert "Up to 1000 characters" in await page.value("document.body.innerText")
    await page.enter("text", "x" * 1001)
    await page.shows("#refusal", "This message has 1001 characters. The limit is 1000.")
    await page.holds("text", "x" * 1001)
    await page.enter("text", "🙂" * 1000)
    await page.shows(f"{SAID}, #refusal", "🙂" * 1000)


async def main(devtools):
    async with websockets.connect(devtools, max_size=None, ping_interval=None) as socket:
        pages = []

        async def visit(room=None, name=None, address=None):
            pages.append(page := Page(socket))
            await page.open(f"http://{address or server.address}/" + (f"#{room}" if room else ""), MANUAL_TIMEOUT_SCRIPT)
            if name:
                await page.enter("name", name)
                await page.shows("#title", f"# {room}")
            return page

        for check in [
            two_people_chat,
            a_silent_cut_loses_nothing,
            a_line_whose_echo_was_lost_shows_once,
            unsent_text_outlasts_a_lost_name_and_a_reload,
            messages_sent_during_a_restart_reach_both_pages,
            reload_after_a_silent_cut_reclaims_the_name,
            duplicated_tab_takes_over_the_name_once,
            unsent_messages_need_confirmation_under_another_name,
            log_follows_after_a_resize_and_never_overflows,
            back_returns_to_the_join_form,
            each_room_keeps_its_log_and_draft,
            limits_are_stated_and_nothing_is_cut,
        ]:
            await asyncio.wait_for(check(visit), 300)
            while pages:
                await pages.pop().call("Page.close")


server.start()
try:
    with launch() as devtools:
        asyncio.run(main(devtools))
finally:
    server.stop()
