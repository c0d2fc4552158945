import io.netty.bootstrap.ServerBootstrap;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelPipeline;
import io.netty.channel.MultiThreadIoEventLoopGroup;
import io.netty.channel.WriteBufferWaterMark;
import io.netty.channel.epoll.EpollIoHandler;
import io.netty.channel.epoll.EpollServerSocketChannel;
import io.netty.channel.socket.SocketChannel;
import io.netty.handler.codec.LineBasedFrameDecoder;
import io.netty.util.concurrent.DefaultEventExecutorGroup;
import java.net.InetSocketAddress;
import java.util.function.Consumer;

/** One loop on the native epoll transport. Usage: Server echo|offload|chat WORKER_COUNT */
public final class Server {
    private static final int MAX_LINE = 1 << 20;

    public static void main(String[] args) throws InterruptedException {
        Consumer<ChannelPipeline> addHandlers = selectHandlers(args[0], Integer.parseInt(args[1]));
        var listener = new ServerBootstrap()
                .group(new MultiThreadIoEventLoopGroup(1, EpollIoHandler.newFactory()))
                .channel(EpollServerSocketChannel.class)
                .childOption(ChannelOption.TCP_NODELAY, true)
                .childHandler(new ChannelInitializer<SocketChannel>() {
                    @Override
                    protected void initChannel(SocketChannel channel) {
                        // Lines keep their newline, so a reply is a slice of the read buffer.
                        channel.pipeline().addLast(new LineBasedFrameDecoder(MAX_LINE, false, true));
                        addHandlers.accept(channel.pipeline());
                    }
                })
                .bind("127.0.0.1", 0)
                .sync()
                .channel();
        int port = ((InetSocketAddress) listener.localAddress()).getPort();
        System.out.println("listening on 127.0.0.1:" + port);
    }

    private static Consumer<ChannelPipeline> selectHandlers(String program, int workerCount) {
        switch (program) {
            case "echo":
                return pipeline -> pipeline.addLast(new Echo());
            case "offload":
                // An executor group keeps each channel's lines in order.
                var pool = new DefaultEventExecutorGroup(workerCount);
                return pipeline -> pipeline.addLast(new InFlightLimiter()).addLast(pool, new Echo());
            case "chat":
                // The default of 64 KiB would close a healthy member after one full read.
                var marks = new WriteBufferWaterMark(4 << 20, 8 << 20);
                return pipeline -> pipeline.addLast(new Chat()).channel().config().setWriteBufferWaterMark(marks);
            default:
                throw new IllegalArgumentException("no such program: " + program);
        }
    }
}
